package cluster_test

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"
	"sigs.k8s.io/yaml"

	"berth.io/berth/internal/placement"
	"berth.io/berth/test/upstream/controlplane"
)

// sidecar runs one of upstream's programs as the controller's pod does, until the scene ends.
func (s *scene) sidecar(name string, flags ...string) {
	process := controlplane.Launch(s.T, "tools/"+name, append(flags, "--retry-interval-max=2s", "--kube-api-qps=200", "--kube-api-burst=400",
		"--kubeconfig="+controlplane.Kubeconfig(s.T, s.token("berth-controller", nil)))...)
	s.Cleanup(func() {
		if s.Failed() {
			s.Logf("%s:\n%s", name, process.Log())
		}
	})
}

func (s *scene) resize(claim, size string) {
	patch := fmt.Sprintf(`{"spec": {"resources": {"requests": {"storage": %q}}}}`, size)
	must(s.admin.CoreV1().PersistentVolumeClaims(s.name).Patch(s.ctx, claim, types.MergePatchType, []byte(patch), metav1.PatchOptions{}))
}

func aClaimGrowsWithinItsPool(s *scene) {
	s.sidecar("csi-resizer", "--csi-address="+s.leader.socket, "--handle-volume-inuse-error=false")
	s.filePool("600Mi", s.a)
	s.class("growing", func(class *storagev1.StorageClass) {
		class.Parameters[placement.FSTypeParameter], class.AllowVolumeExpansion = placement.XFS, new(true)
	})
	s.claim("data", "300Mi", ofClass("growing"), marked(s.a))
	v := s.bound("data").write("precious")
	v.use(func(file *os.File) {
		s.resize("data", "500Mi")
		s.eventually(func() error {
			if status := must(s.api.Claims.In(s.name).Get(s.ctx, "data")).Status; status.Capacity.Storage().String() != "500Mi" {
				return fmt.Errorf("the claim's status is %+v", status)
			}
			return nil
		})
		s.check(unix.Fallocate(int(file.Fd()), 0, 0, 350<<20))
	})
	s.resize("data", "700Mi")
	s.awaitEvent("data", "which has 100Mi free")
	if v.wantData("precious"); v.object().Status.Size.String() != "500Mi" {
		s.Errorf("the Volume's status is %+v", v.object().Status)
	}
}

func copying(group, kind, name string) claimEdit {
	return func(claim *corev1.PersistentVolumeClaim) {
		if claim.Spec.DataSource = (&corev1.TypedLocalObjectReference{Kind: kind, Name: name}); group != "" {
			claim.Spec.DataSource.APIGroup = &group
		}
	}
}

// snapshotAPI makes an object once its CRD is served, and returns the client of its kind.
func (s *scene) snapshotAPI(resource, namespace, text string) dynamic.ResourceInterface {
	client := dynamic.NewForConfigOrDie(s.plane.Admin(s.T)).
		Resource(schema.GroupVersionResource{Group: placement.SnapshotGroup, Version: "v1", Resource: resource}).Namespace(namespace)
	object := &unstructured.Unstructured{}
	s.check(yaml.Unmarshal([]byte("{apiVersion: snapshot.storage.k8s.io/v1, "+text+"}"), object))
	s.eventually(func() error {
		_, err := client.Create(s.ctx, object, metav1.CreateOptions{})
		return err
	})
	return client
}

func snapshotsAndClonesFollowTheirSource(s *scene) {
	s.install(s.T, "--set=snapshots.install=true")
	s.snapshotAPI("volumesnapshotclasses", "", "kind: VolumeSnapshotClass, metadata: {name: berth}, driver: csi.berth.io, deletionPolicy: Delete")
	const noGroups = "--feature-gates=CSIVolumeGroupSnapshot=false"
	s.sidecar("snapshot-controller", noGroups, "--leader-election", "--leader-election-namespace="+installation)
	s.sidecar("csi-snapshotter", noGroups, "--csi-address="+s.leader.socket, "--extra-create-metadata")
	s.filePool("200Mi", s.a, s.b)
	s.claim("source", "16Mi", marked(s.b))
	source := s.bound("source").write("monday")
	snapshots := s.snapshotAPI("volumesnapshots", s.name,
		"kind: VolumeSnapshot, metadata: {name: nightly}, spec: {volumeSnapshotClassName: berth, source: {persistentVolumeClaimName: source}}")
	s.eventually(func() error {
		object := must(snapshots.Get(s.ctx, "nightly", metav1.GetOptions{})).Object
		if ready, _, _ := unstructured.NestedBool(object, "status", "readyToUse"); !ready {
			return fmt.Errorf("the snapshot is %v", object)
		}
		return nil
	})
	source.write("friday")
	s.wantOutput("volumes", 0, s.name+"/nightly "+s.name+" 16Mi", "ext4-snapshot")

	// The stock scheduler is made to choose the wrong node, for the copies and for a claim beside them.
	s.claim("restored", "32Mi", marked(s.a), copying(placement.SnapshotGroup, "VolumeSnapshot", "nightly"))
	s.claim("clone", "16Mi", copying("", "PersistentVolumeClaim", "source"))
	s.claim("plain", "16Mi")
	pod := s.podTemplate("user", "plain", "clone")
	pod.Spec.Affinity = &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{PreferredDuringSchedulingIgnoredDuringExecution: []corev1.PreferredSchedulingTerm{{
		Weight: 100, Preference: corev1.NodeSelectorTerm{MatchExpressions: []corev1.NodeSelectorRequirement{{Key: corev1.LabelHostname, Operator: "In", Values: []string{s.a.name}}}},
	}}}}
	must(s.api.Pods.Create(s.ctx, pod))
	s.bound("restored").wantData("monday")
	s.bound("clone").wantData("friday")
	if n := s.nodeOf("user"); n != s.b || s.bound("plain").node != s.b {
		s.Errorf("the pod is on %s, away from its clone's source", n.name)
	}
	s.check(snapshots.Delete(s.ctx, "nightly", metav1.DeleteOptions{}))
	s.eventually(func() error { return s.hasVolumes(4) })
}
