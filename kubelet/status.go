package kubelet

import (
	"context"
	"errors"
	"maps"
	"net"
	"runtime"
	"strings"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	podresourcesapi "k8s.io/kubelet/pkg/apis/podresources/v1"

	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/host/machine"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/kubelet/internal/csiclient"
	"berth.io/berth/kubelet/internal/member"
)

// version is that of the Kubernetes API which the kubelet implements.
const version = "v1.37.2+berth"

func (j joined) Drivers(ctx context.Context) ([]csiclient.Info, error) { return j.drivers.Infos(ctx) }

func (j joined) VolumesInUse() ([]corev1.UniqueVolumeName, bool) { return j.node.Volumes.InUse() }

func (j joined) SetPodCIDRs(ctx context.Context, cidrs []string) error {
	return j.node.Runtime.SetPodCIDR(ctx, strings.Join(cidrs, ","))
}

func (j joined) NodeStatus(ctx context.Context) corev1.NodeStatus {
	status := corev1.NodeStatus{
		NodeInfo:  machineInfo(),
		Addresses: []corev1.NodeAddress{{Type: corev1.NodeInternalIP, Address: j.node.HostIP}, {Type: corev1.NodeHostName, Address: j.options.Nodename}},
	}
	status.DaemonEndpoints.KubeletEndpoint.Port = int32(j.membership.listener.Addr().(*net.TCPAddr).Port)
	status.Capacity, status.Allocatable = j.node.Devices.Capacity()
	maps.Copy(status.Capacity, j.node.Capacity)
	maps.Copy(status.Allocatable, j.node.Allocatable)
	j.withholdMinimums(status.Allocatable)
	var err error
	status.NodeInfo.ContainerRuntimeVersion, err = j.node.Runtime.Health(ctx)
	if j.stopping.Load() {
		err = errors.New("the node is shutting down")
	}
	ready := corev1.NodeCondition{Type: corev1.NodeReady, Status: corev1.ConditionTrue, Reason: "KubeletReady", Message: "berth is ready to run pods"}
	if err != nil {
		ready.Status, ready.Reason, ready.Message = corev1.ConditionFalse, "KubeletNotReady", err.Error()
	}
	status.Conditions = append(append(j.pressure.Conditions(), j.networkConditions()...), ready)
	return status
}

// nodeChanged wakes whatever waits for a plugin, and has the node's status reported.
func (k *Kubelet) nodeChanged() {
	k.wakeWaiting()
	if k.membership != nil {
		k.membership.NodeChanged()
	}
}

// machineInfo leaves empty what the machine does not tell.
func machineInfo() corev1.NodeSystemInfo {
	info := corev1.NodeSystemInfo{
		MachineID: files.Text("/etc/machine-id"), SystemUUID: files.Text("/sys/class/dmi/id/product_uuid"), BootID: machine.BootID(),
		KubeletVersion: version, OperatingSystem: runtime.GOOS, Architecture: runtime.GOARCH,
	}
	if name := new(unix.Utsname); unix.Uname(name) == nil {
		info.KernelVersion = unix.ByteSliceToString(name.Release[:])
	}
	for line := range strings.Lines(files.Text("/etc/os-release")) {
		if name, ok := strings.CutPrefix(line, "PRETTY_NAME="); ok {
			info.OSImage = strings.Trim(name, "\"'\n")
		}
	}
	return info
}

// podResourcesProvider tells PodResources who holds what.
type podResourcesProvider struct{ *Kubelet }

func (h podResourcesProvider) PodResources() (pods []*podresourcesapi.PodResources) {
	for _, w := range h.snapshot() {
		pod := w.Pod()
		if w.Released() || pod.Name == "" {
			continue
		}
		held := &podresourcesapi.PodResources{Name: pod.Name, Namespace: pod.Namespace}
		for _, c := range podspec.LongRunning(pod) {
			held.Containers = append(held.Containers, &podresourcesapi.ContainerResources{
				Name: c.Name, Devices: h.node.Devices.ContainerDevices(pod.UID, c.Name), DynamicResources: h.node.Claims.ContainerClaims(pod.UID, &c),
			})
		}
		h.node.Cgroups.Report(pod, held)
		pods = append(pods, held)
	}
	return pods
}

func (h podResourcesProvider) AllocatableResources() *podresourcesapi.AllocatableResourcesResponse {
	cpus, memory := h.node.Cgroups.Offer()
	return &podresourcesapi.AllocatableResourcesResponse{Devices: h.node.Devices.Allocatable(), CpuIds: cpus, Memory: memory}
}

// networkConditions keeps a scheduler from a node whose network takes no new pod. Unlike
// a node that is not Ready, it has none of its pods evicted.
func (k *Kubelet) networkConditions() []corev1.NodeCondition {
	if err := k.networkClosed(); err != nil {
		return []corev1.NodeCondition{{Type: corev1.NodeNetworkUnavailable, Status: corev1.ConditionTrue, Reason: member.NetworkClosed, Message: err.Error()}}
	}
	return nil
}
