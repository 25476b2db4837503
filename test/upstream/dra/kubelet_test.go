package dra_test

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/klog/v2"
	cdi "tags.cncf.io/container-device-interface/specs-go"

	"berth.io/berth/internal/driver/dra"
	"berth.io/berth/internal/kube"
)

// edits returns what a runtime would find for the CDI devices that the kubelet gives the pod's container.
func (s *scene) edits(pod *corev1.Pod) (all []cdi.ContainerEdits) {
	known := map[string]cdi.ContainerEdits{}
	for _, path := range must(filepath.Glob(filepath.Join(s.dir, "cdi", "*.json"))) {
		var spec cdi.Spec
		s.check(json.Unmarshal(must(os.ReadFile(path)), &spec))
		s.check(cdi.ValidateVersion(&spec))
		for _, device := range spec.Devices {
			known[spec.Kind+"="+device.Name] = device.ContainerEdits
		}
	}
	for _, device := range must(s.kubelet.GetResources(pod, &pod.Spec.Containers[0])).CDIDevices {
		all = append(all, known[device.Name])
	}
	return all
}

func theSchedulerAllocatesAndUpstreamsKubeletPrepares(s *scene) {
	s.claim("large", largeDisk+with("mountPath: /data"))
	large := s.pod("large")
	s.awaitPrepare(large, "")
	if got := s.devicesOf("large"); !slices.Equal(got, []string{nameOf(s.disks[4])}) {
		s.Fatalf("the selector chose %q", got)
	}
	mount := s.edits(large)[0].Mounts[0]
	s.check(os.WriteFile(filepath.Join(mount.HostPath, "note"), []byte("kept"), 0o600))

	s.claim("pair", `requests: [{name: disks, exactly: {deviceClassName: disk.berth.io, count: 2}}], constraints: [{matchAttribute: dra.berth.io/pool}]`+
		with("devicePath: /dev/disks/, readOnly: true"))
	pair := s.pod("pair")
	s.awaitPrepare(pair, "")
	if got := s.devicesOf("pair"); len(got) != 2 || slices.Contains(got, nameOf(s.disks[0])) {
		s.Errorf("matching pools chose %q", got)
	}
	for i, edits := range s.edits(pair) {
		var stat unix.Stat_t
		node := edits.DeviceNodes[0]
		s.check(unix.Stat(node.HostPath, &stat))
		if node.Path != fmt.Sprint("/dev/disks/", i) || node.Permissions != "r" || stat.Rdev != unix.Mkdev(uint32(node.Major), uint32(node.Minor)) {
			s.Errorf("disk %d is %+v", i, node)
		}
	}
	s.awaitOutput("resourceclaim/large", "who")

	s.agent.Kill()
	s.startAgent()
	s.remove(pair)
	if note := must(os.ReadFile(filepath.Join(mount.HostPath, "note"))); string(note) != "kept" || mount.ContainerPath != "/data" {
		s.Errorf("%+v holds %q", mount, note)
	}
	// A kubelet deletes a driver's slices when it starts.
	for _, slice := range must(s.api.ResourceSlices.List(s.ctx)) {
		s.check(s.api.ResourceSlices.Delete(s.ctx, slice))
	}
}

func (s *scene) awaitHealth(pod *corev1.Pod, health corev1.ResourceHealthStatus) {
	s.Helper()
	s.eventually(func() error {
		status := &corev1.PodStatus{ContainerStatuses: []corev1.ContainerStatus{{Name: "app"}}}
		s.kubelet.UpdateAllocatedResourcesStatus(klog.Logger{}, pod, status)
		got := status.ContainerStatuses[0].AllocatedResourcesStatus
		return want(len(got) == 1 && got[0].Resources[0].Health == health, "the status is %+v, want %s", got, health)
	})
}

func aDiskThatFailsIsUnhealthyAndTaintedOrWithdrawn(s *scene) {
	disk := s.disks[4]
	s.claim("large", largeDisk)
	pod := s.pod("large")
	s.awaitPrepare(pod, "")
	s.awaitHealth(pod, corev1.ResourceHealthStatusHealthy)
	disk.Detach(s.T)
	s.awaitHealth(pod, corev1.ResourceHealthStatusUnhealthy)
	s.eventually(func() error {
		devices := s.published()
		i := slices.IndexFunc(devices, func(d resourceapi.Device) bool { return d.Name == nameOf(disk) })
		if node := s.edits(pod)[0].DeviceNodes[0]; node.Major != 0 {
			return fmt.Errorf("a container would still get %+v", node)
		}
		if !s.taints {
			return want(i < 0, "the disk is still published")
		}
		return want(i >= 0 && len(devices[i].Taints) == 1 && devices[i].Taints[0].Key == dra.FailingTaint, "the devices are %+v", devices)
	})
	disk.Attach(s.T)
	s.awaitHealth(pod, corev1.ResourceHealthStatusHealthy)
}

func anAgentWritesOnlyItsOwnSlices(s *scene) {
	agent, own := must(kube.New(s.agentIdentity)), must(s.api.ResourceSlices.List(s.ctx))[0]
	for _, edit := range []func(*resourceapi.ResourceSliceSpec){
		func(spec *resourceapi.ResourceSliceSpec) { spec.NodeName = new("node-b") },
		func(spec *resourceapi.ResourceSliceSpec) { spec.Driver = "gpu.example.com" },
	} {
		slice := &resourceapi.ResourceSlice{Spec: own.Spec}
		slice.Name = "forged"
		edit(&slice.Spec)
		if _, err := agent.ResourceSlices.Create(s.ctx, slice); err == nil || !strings.Contains(err.Error(), "only berth's ResourceSlices of its own node") {
			s.Errorf("writing %+v gives %v", slice.Spec, err)
		}
	}
}
