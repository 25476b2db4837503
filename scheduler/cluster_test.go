package scheduler

import (
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/component-helpers/storage/volume"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model/nodecapacity"
	"berth.io/berth/internal/model/placement"
)

// failer is what testing and rapid have in common.
type failer interface {
	Helper()
	Fatalf(format string, args ...any)
}

// cluster is a book with a class for each of the pools "fast", "other" and "raw".
type cluster struct {
	*Book
	*Scheduler
	t failer
}

func newCluster(t failer) cluster {
	book := NewBook()
	for _, pool := range []string{"fast", "other", "raw"} {
		book.Observe(classOf(pool))
	}
	return cluster{book, NewScheduler(book), t}
}

func named(name string) metav1.ObjectMeta { return metav1.ObjectMeta{Name: name, UID: types.UID(name)} }

func nodeOf(name string) *corev1.Node { return &corev1.Node{ObjectMeta: named(name)} }

func classOf(pool string) *storagev1.StorageClass {
	return &storagev1.StorageClass{ObjectMeta: named(pool), Provisioner: v1alpha1.CSIDriverName, Parameters: map[string]string{"pool": pool}}
}

// filePool has that many of its 100Gi free.
func filePool(name string, freeGi int64) placement.Pool {
	return placement.Pool{Name: name, Kind: placement.File, CapacityBytes: 100 * units.Gi, QuotaBytes: freeGi * units.Gi, Filesystem: name, FilesystemBytes: units.Ti}
}

// rawPool has that many free disks of 10Gi, behind both doors.
func rawPool(free int) placement.Pool {
	pool := placement.Pool{Name: "raw", Kind: placement.Whole, CapacityBytes: 100 * units.Gi, Via: []v1alpha1.Door{v1alpha1.DoorCSI, v1alpha1.DoorDevicePlugin}}
	for i := range free {
		pool.Disks = append(pool.Disks, placement.Disk{ID: fmt.Sprint("disk-", i), Bytes: 10 * units.Gi})
	}
	return pool
}

func storageOf(node string, counted []string, pools ...placement.Pool) *v1alpha1.NodeStorage {
	storage := &v1alpha1.NodeStorage{ObjectMeta: named(node)}
	storage.Status.Conditions = []metav1.Condition{{Type: v1alpha1.ConditionReady, Status: metav1.ConditionTrue}}
	nodecapacity.Publish(&storage.Status, placement.Node{Pools: pools}, counted)
	return storage
}

func (c cluster) addNode(name string, pools ...placement.Pool) {
	c.Observe(nodeOf(name))
	c.Observe(storageOf(name, nil, pools...))
}

func claimOf(name, pool string, gi int64) *corev1.PersistentVolumeClaim {
	return &corev1.PersistentVolumeClaim{ObjectMeta: named(name), Spec: corev1.PersistentVolumeClaimSpec{
		StorageClassName: &pool,
		Resources:        corev1.VolumeResourceRequirements{Requests: corev1.ResourceList{"storage": *resource.NewQuantity(gi*units.Gi, resource.BinarySI)}},
	}}
}

func selected(claim *corev1.PersistentVolumeClaim, node string) *corev1.PersistentVolumeClaim {
	claim = claim.DeepCopy()
	metav1.SetMetaDataAnnotation(&claim.ObjectMeta, volume.AnnSelectedNode, node)
	return claim
}

func bound(claim *corev1.PersistentVolumeClaim) *corev1.PersistentVolumeClaim {
	claim = claim.DeepCopy()
	claim.Spec.VolumeName = "pvc-" + string(claim.UID)
	return claim
}

func volumeOf(claim *corev1.PersistentVolumeClaim, node string) *v1alpha1.Volume {
	return &v1alpha1.Volume{
		ObjectMeta: named("pvc-" + string(claim.UID)),
		Spec: v1alpha1.VolumeSpec{
			Node: node, Pool: *claim.Spec.StorageClassName, Bytes: claim.Spec.Resources.Requests.Storage().Value(), ClaimNamespace: claim.Namespace, ClaimName: claim.Name,
		},
	}
}

func podOf(name string, claims ...*corev1.PersistentVolumeClaim) *corev1.Pod {
	pod := &corev1.Pod{ObjectMeta: named(name)}
	for _, claim := range claims {
		source := corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim.Name}}
		pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{VolumeSource: source})
	}
	return pod
}

// podByLimit asks for disks of "raw". The node may be empty.
func podByLimit(name, node string, disks int64) *corev1.Pod {
	limits := corev1.ResourceList{v1alpha1.DiskResourcePrefix + "raw": *resource.NewQuantity(disks, resource.DecimalSI)}
	return &corev1.Pod{ObjectMeta: named(name), Spec: corev1.PodSpec{
		NodeName: node, Containers: []corev1.Container{{Resources: corev1.ResourceRequirements{Limits: limits}}},
	}}
}

// pod shows the book the claims, and returns the needs of a pod that has them.
func (c cluster) pod(name string, claims ...*corev1.PersistentVolumeClaim) Needs {
	c.t.Helper()
	for _, claim := range claims {
		c.Observe(claim)
	}
	return c.needsOf(podOf(name, claims...))
}

func (c cluster) needsOf(pod *corev1.Pod) Needs {
	c.t.Helper()
	needs, err := c.Needs(pod)
	if err != nil {
		c.t.Fatalf("%v", err)
	}
	return needs
}

func (c cluster) mustReserve(needs Needs, node string) {
	c.t.Helper()
	if err := c.Reserve(needs, node); err != nil {
		c.t.Fatalf("Reserve on %s: %v", node, err)
	}
}

// filters checks Filter's verdict: an empty reason for a fit, or else part of the reason.
func (c cluster) filters(needs Needs, node, reason string) {
	c.t.Helper()
	err := c.Filter(needs, nodeOf(node))
	if (err == nil) != (reason == "") || err != nil && !strings.Contains(err.Error(), reason) {
		c.t.Fatalf("Filter on %s: %v, want %q", node, err, reason)
	}
}

func (c cluster) freeGi(node string) int64 {
	pool, _ := c.view(node).capacity.Pool("fast")
	return pool.FreeBytes() / units.Gi
}

func (c cluster) hasFree(node string, gi int64) {
	c.t.Helper()
	if free := c.freeGi(node); free != gi {
		c.t.Fatalf("%s has %dGi free, want %dGi", node, free, gi)
	}
}
