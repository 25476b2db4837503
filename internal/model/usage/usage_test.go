package usage_test

import (
	"fmt"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	api "k8s.io/kubelet/pkg/apis/podresources/v1"

	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/usage"
)

func expect(t *testing.T, facts usage.Facts, want ...string) {
	t.Helper()
	var got []string
	for _, h := range facts.Join() {
		what := fmt.Sprint(h.IDs)
		if h.Path != "" {
			what = h.Path
		}
		got = append(got, fmt.Sprintf("%s/%s/%s %s %s %s", h.Namespace, h.Pod, h.Container, h.Kind, h.Resource, what))
	}
	if !slices.Equal(got, want) {
		t.Errorf("got  %q\nwant %q", got, want)
	}
}

func TestUpstreamsEntryForEachDeviceAndNUMANodeIsMerged(t *testing.T) {
	disk := model.Disk{ID: "wwid:naa.1", Path: "/dev/sdb", Pool: "raw", Owner: model.Owner{UID: "u"}}
	entry := func(resource, id string) *api.ContainerDevices {
		return &api.ContainerDevices{ResourceName: resource, DeviceIds: []string{id}}
	}
	expect(t, usage.Facts{Disks: []model.Disk{disk}, Resources: []*api.PodResources{{
		Namespace: "ns", Name: "p", Containers: []*api.ContainerResources{{
			Name: "c", CpuIds: []int64{10, 2},
			Devices: []*api.ContainerDevices{entry("a/gpu", "1"), entry("disk.berth.io/raw", disk.ID.Short()), entry("a/gpu", "0"), entry("a/gpu", "1")},
			DynamicResources: []*api.DynamicResource{{
				ClaimName: "nic", ClaimResources: []*api.ClaimResource{{DriverName: "d", PoolName: "n", DeviceName: "vf"}},
			}},
		}},
	}}},
		"ns/p/c CPU cpu [2 10]", "ns/p/c Device a/gpu [0 1]", "ns/p/c Disk disk.berth.io/raw /dev/sdb", "ns/p/c ResourceClaim nic [d/n/vf]")
}

func TestWhatTheKubeletLeavesOutComesFromTheLedger(t *testing.T) {
	expect(t, usage.Facts{
		Disks: []model.Disk{
			{ID: "a", Path: "/dev/sda", Pool: "raw", Owner: model.Owner{UID: "known"}},
			{ID: "b", Path: "/dev/sdb", Pool: "raw", Owner: model.Owner{UID: "gone"}},
			{ID: "c", Path: "/dev/sdc", Pool: "raw"},
		},
		Pods: []*corev1.Pod{{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: "init", UID: "known"}}},
	}, "// Disk disk.berth.io/raw /dev/sdb", "ns/init/ Disk disk.berth.io/raw /dev/sda")
}

func TestAClaimIsHeldByTheContainersThatUseItUntilTheirPodEnds(t *testing.T) {
	pod := func(name string, phase corev1.PodPhase, source corev1.VolumeSource) *corev1.Pod {
		mounts := []corev1.VolumeMount{{Name: "v"}}
		return &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: name}, Status: corev1.PodStatus{Phase: phase}, Spec: corev1.PodSpec{
			Volumes:        []corev1.Volume{{Name: "v", VolumeSource: source}},
			InitContainers: []corev1.Container{{Name: "setup", VolumeMounts: mounts}},
			Containers:     []corev1.Container{{Name: "bystander"}, {Name: "user", VolumeMounts: mounts}},
		}}
	}
	claim := func(name string) corev1.VolumeSource {
		return corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: name}}
	}
	volume := func(name, claim string) model.Volume {
		return model.Volume{Name: name, ClaimNamespace: "ns", ClaimName: claim}
	}
	expect(t, usage.Facts{
		Volumes: []model.Volume{volume("pv1", "data"), volume("pv2", "old"), volume("pv3", "job-v")},
		Pods: []*corev1.Pod{
			pod("db", corev1.PodRunning, claim("data")), pod("done", corev1.PodSucceeded, claim("old")),
			pod("job", corev1.PodRunning, corev1.VolumeSource{Ephemeral: &corev1.EphemeralVolumeSource{}}),
		},
	}, "ns// Claim old [pv2]", "ns/db/user Claim data [pv1]", "ns/job/user Claim job-v [pv3]")
}
