package confine

import (
	"cmp"
	"maps"
	"math"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	resourcehelper "k8s.io/component-helpers/resource"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/utils/ptr"

	"berth.io/berth/internal/host/cgroup"
	"berth.io/berth/internal/model/allocatable"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/kubelet/internal/lifecycle"
)

// Upstream kubelet's scores: the higher, the sooner the kernel kills a process when the machine runs out.
const (
	guaranteedScore = -997
	bestEffortScore = 1000
	// nodeCritical is the priority of the class system-node-critical.
	nodeCritical = 2_000_001_000
)

// mostCPUs is beyond any machine, and within what the kernel takes as a quota.
const mostCPUs = 1 << 20

func milliCPUs(amount *resource.Quantity) int64 {
	if amount.CmpInt64(mostCPUs) > 0 {
		return mostCPUs * 1000
	}
	return amount.MilliValue()
}

func bytesOf(amount *resource.Quantity) int64 {
	if amount.CmpInt64(math.MaxInt64) > 0 {
		return math.MaxInt64
	}
	return amount.Value()
}

func shares(milliCPUs int64) int64 { return min(max(milliCPUs*1024/1000, 2), 262144) }

// quota is at least the kernel's least, or 0 for no limit.
func quota(limit *resource.Quantity) int64 {
	if limit.IsZero() {
		return 0
	}
	return max(milliCPUs(limit)*cgroup.Period/1000, 1000)
}

// hugePages gives every size that the machine has a limit, so a pod gets none that it did not ask for.
func hugePages(machine, limits corev1.ResourceList) map[int64]int64 {
	bySize := map[int64]int64{}
	for name := range machine {
		if size := allocatable.PageSize(name); size > 0 {
			bySize[size] = bytesOf(limits.Name(name, resource.BinarySI))
		}
	}
	return bySize
}

// ownLimits returns those of the pod's own resources.
func ownLimits(pod *corev1.Pod) corev1.ResourceList {
	return ptr.Deref(pod.Spec.Resources, corev1.ResourceRequirements{}).Limits
}

// podLimits bounds the pod as a whole, in CPU or memory only if it or each of its containers is.
func podLimits(pod *corev1.Pod, machine corev1.ResourceList) cgroup.Limits {
	requests, limits := allocatable.Requests(pod), resourcehelper.PodLimits(pod, resourcehelper.PodResourcesOptions{})
	for c := range lifecycle.Containers(pod) {
		for _, name := range []corev1.ResourceName{corev1.ResourceCPU, corev1.ResourceMemory} {
			if own, whole := c.Resources.Limits[name], ownLimits(pod)[name]; own.IsZero() && whole.IsZero() {
				delete(limits, name)
			}
		}
	}
	return cgroup.Limits{
		Shares: shares(milliCPUs(requests.Cpu())), Quota: quota(limits.Cpu()), Memory: bytesOf(limits.Memory()),
		HugePages: hugePages(machine, requests),
	}
}

// containerLimits gives a container the pod's own limits where it has none.
func containerLimits(pod *corev1.Pod, c *corev1.Container, machine corev1.ResourceList) *runtimeapi.LinuxContainerResources {
	limits := corev1.ResourceList{}
	maps.Copy(limits, ownLimits(pod))
	for name, amount := range c.Resources.Limits {
		if !amount.IsZero() {
			limits[name] = amount
		}
	}
	request, asked := c.Resources.Requests[corev1.ResourceCPU]
	if !asked {
		request = *limits.Cpu()
	}
	r := &runtimeapi.LinuxContainerResources{
		CpuShares: shares(milliCPUs(&request)), CpuQuota: quota(limits.Cpu()), CpuPeriod: cgroup.Period,
		MemoryLimitInBytes: bytesOf(limits.Memory()), OomScoreAdj: oomScore(pod, c, machine.Memory().Value()),
		// A container that runs out of memory is killed whole, and so restarts.
		Unified: map[string]string{"memory.oom.group": "1"},
	}
	pages := hugePages(machine, limits)
	for _, size := range slices.Sorted(maps.Keys(pages)) {
		r.HugepageLimits = append(r.HugepageLimits, &runtimeapi.HugepageLimit{PageSize: cgroup.PageName(size), Limit: uint64(pages[size])})
	}
	return r
}

// oomScore puts a Burstable container between the other classes, the lower the more memory it requests.
func oomScore(pod *corev1.Pod, c *corev1.Container, machineMemory int64) int64 {
	switch class := lifecycle.QOSClass(pod); {
	case class == corev1.PodQOSGuaranteed || ptr.Deref(pod.Spec.Priority, 0) >= nodeCritical || pod.Spec.PriorityClassName == "system-node-critical":
		return guaranteedScore
	case class == corev1.PodQOSBestEffort:
		return bestEffortScore
	}
	requestOf := func(c corev1.Container) int64 { return min(bytesOf(c.Resources.Requests.Memory()), machineMemory) }
	request := requestOf(*c)
	if podspec.IsSidecar(c) && !slices.ContainsFunc(pod.Spec.Containers, func(app corev1.Container) bool { return app.Name == c.Name }) {
		// It must outlast at least one of the containers that it serves.
		least := slices.MinFunc(pod.Spec.Containers, func(a, b corev1.Container) int { return cmp.Compare(requestOf(a), requestOf(b)) })
		request = max(request, requestOf(least))
	}
	if resourcehelper.IsPodLevelRequestsSet(pod) {
		named := resourcehelper.AggregateContainerRequests(pod, resourcehelper.PodResourcesOptions{})
		unnamed := min(bytesOf(pod.Spec.Resources.Requests.Memory()), machineMemory) - bytesOf(named.Memory())
		request += max(unnamed, 0) / int64(len(pod.Spec.InitContainers)+len(pod.Spec.Containers))
	}
	return min(max(1000-1000*request/machineMemory, 1000+guaranteedScore), bestEffortScore-1)
}
