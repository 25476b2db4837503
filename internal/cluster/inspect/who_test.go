package inspect

import (
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/usage"
)

func TestWhoListsEachThingOnceForAPod(t *testing.T) {
	mounts := []corev1.VolumeMount{{Name: "v"}}
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "db", UID: "pod"}, Spec: corev1.PodSpec{
		Containers: []corev1.Container{{Name: "main", VolumeMounts: mounts}, {Name: "backup", VolumeMounts: mounts}},
		Volumes:    []corev1.Volume{{Name: "v", VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: "data"}}}},
	}}
	got := byPod("a", usage.Facts{
		Pods:    []*corev1.Pod{pod},
		Volumes: []model.Volume{{Name: "pvc-1", ClaimNamespace: "shop", ClaimName: "data", Disk: "1"}, {Name: "pvc-2", ClaimNamespace: "shop", ClaimName: "unused"}},
		Disks: []model.Disk{
			{ID: "1", Path: "/dev/sda"},
			{ID: "2", Pool: "raw", Owner: model.Owner{Door: v1alpha1.DoorDevicePlugin, UID: "pod"}},
			{ID: "3", Pool: "raw", Owner: model.Owner{Door: v1alpha1.DoorDevicePlugin, UID: "deleted"}},
			{ID: "4", Pool: "raw", Owner: model.Owner{Door: v1alpha1.DoorDRA, UID: "claim"}},
		},
		ResourceClaims: []*resourceapi.ResourceClaim{{
			ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "scratch", UID: "claim"},
			Status:     resourceapi.ResourceClaimStatus{ReservedFor: []resourceapi.ResourceClaimConsumerReference{{Resource: "pods", Name: "db"}}},
		}},
	})
	want := []Holding{
		{Node: "a", Pod: "deleted", Resource: "disk.berth.io/raw", Disk: "3"},
		{Node: "a", Namespace: "shop", Pod: "db", Resource: "disk.berth.io/raw", Disk: "2"},
		{Node: "a", Namespace: "shop", Pod: "db", Resource: "resourceclaim/scratch", Disk: "4"},
		{Node: "a", Namespace: "shop", Pod: "db", Resource: "claim/data", Volume: "pvc-1", Disk: "1", Path: "/dev/sda"},
	}
	if !slices.Equal(got, want) {
		t.Errorf("got  %v\nwant %v", got, want)
	}
}
