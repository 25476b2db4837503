package scheduler_test

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/scheduler"
)

// In kube-scheduler, New keeps a Book up to date. This one is filled by hand.
func Example() {
	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "node-a"}}
	book := scheduler.NewBook()
	book.Observe(node)
	book.Observe(&v1alpha1.NodeStorage{ObjectMeta: node.ObjectMeta, Status: v1alpha1.NodeStorageStatus{
		Conditions: []metav1.Condition{{Type: v1alpha1.ConditionReady, Status: metav1.ConditionTrue}},
		Pools:      []v1alpha1.PoolRoom{{Name: "fast", Kind: "file", CapacityBytes: 100 << 30, QuotaBytes: 100 << 30, FilesystemBytes: 1 << 40}},
	}})
	book.Observe(&storagev1.StorageClass{
		ObjectMeta: metav1.ObjectMeta{Name: "fast"}, Provisioner: v1alpha1.CSIDriverName, Parameters: map[string]string{"pool": "fast"},
	})
	podWith60Gi := func(name string) scheduler.Needs {
		meta := metav1.ObjectMeta{Name: name, UID: types.UID(name)}
		book.Observe(&corev1.PersistentVolumeClaim{ObjectMeta: meta, Spec: corev1.PersistentVolumeClaimSpec{
			StorageClassName: new("fast"),
			Resources:        corev1.VolumeResourceRequirements{Requests: corev1.ResourceList{"storage": resource.MustParse("60Gi")}},
		}})
		needs, err := book.Needs(&corev1.Pod{ObjectMeta: meta, Spec: corev1.PodSpec{Volumes: []corev1.Volume{{
			VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: name}},
		}}}})
		if err != nil {
			panic(err)
		}
		return needs
	}

	s, first, second := scheduler.NewScheduler(book), podWith60Gi("db-0"), podWith60Gi("db-1")
	fmt.Println(s.Reserve(first, node.Name))
	fmt.Println(s.Filter(second, node))
	s.Unreserve(first, node.Name)
	fmt.Println(s.Filter(second, node))
	// Output:
	// <nil>
	// needs 60Gi of pool "fast" (db-1 60Gi), which has 40Gi free: 20Gi (21474836480 bytes) missing; 60Gi is reserved for other claims
	// <nil>
}
