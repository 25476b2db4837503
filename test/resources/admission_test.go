package resources_test

import (
	"fmt"
	"testing"

	hostmachine "berth.io/berth/internal/host/machine"
	"berth.io/berth/internal/testbed/berthnode"
	"berth.io/berth/podresources"
)

// leaving returns the flag that leaves pods that many thousandths of a CPU.
func leaving(milli int64) string {
	machine := hostmachine.Capacity()
	return fmt.Sprintf("--reserved-cpu=%dm", machine.Cpu().MilliValue()-milli)
}

func TestAPodWaitsForSpaceAndOneThatRanKeepsIt(t *testing.T) {
	b := berthnode.New(t).Start("--no-cgroups", leaving(900), "--max-pods=3")
	contains(t, b.Log(), "no CPU or memory limit is enforced")
	refused := b.Run(pod("p", only("", "securityContext: {capabilities: {add: [ALL]}}")), "apply", "-f", "-")
	equal(t, "the status of applying a pod that needs cgroups", refused.Status, 2)
	contains(t, refused.Stderr, "capabilities.add[0]", "no cgroup")
	b.Apply(pod("first", only("requests: {cpu: 500m}")))

	// Its init container runs beside the sidecar, so it counts for 450m.
	initial := "initContainers: [" + container("side", idle, "requests: {cpu: 150m}", "restartPolicy: Always") + ", " +
		container("init", "true", "requests: {cpu: 300m}") + "]"
	submit(b, pod("large", initial, only("requests: {cpu: 100m}")))
	waiting := b.AwaitPod("large", waitingFor("OutOfcpu"))
	equal(t, "the message", waiting.Status.Message, "the pod requests 450m of cpu, and other pods have 500m of the node's 900m")
	contains(t, b.Must("pods"), "OutOfcpu")

	b.Apply(pod("small", only("limits: {cpu: 100m, memory: 32Mi}")) + pod("third", only("")))
	submit(b, pod("fourth", only("")))
	b.AwaitPod("fourth", waitingFor("OutOfpods"))
	b.Must("delete", "pod", "fourth", "third", "first")
	b.AwaitPod("large", running)

	resources := podresources.NewClient(b.Root + "/kubelet/pod-resources/kubelet.sock")
	held, err := resources.Get(t.Context(), "default", "small")
	check(t, err)
	offer, err := resources.GetAllocatableResources(t.Context())
	check(t, err)
	equal(t, "CPUs and memory that are reported without cgroups", len(held.Containers[0].Memory)+len(offer.CpuIds)+len(offer.Memory), 0)

	submit(b, pod("late", only("requests: {cpu: 400m}")))
	b.AwaitPod("late", waitingFor("OutOfcpu"))
	b.Stop()
	b.Start("--no-cgroups", leaving(420))
	b.AwaitPod("large", running)
	b.AwaitPod("small", running)
	b.Shell("large", "true")
	contains(t, b.AwaitPod("late", waitingFor("OutOfcpu")).Status.Message, "other pods have 550m")
}

func TestWhatCouldNeverRunIsBadInput(t *testing.T) {
	b := berthnode.New(t)
	fits := pod("p", only(""))
	for _, c := range []struct{ manifest, flag, says string }{
		{pod("p", only("limits: {cpu: 1}")), leaving(900), "the pod requests 1 of cpu, and the node has only 900m for pods"},
		{pod("p", "resources: {requests: {memory: 1Ei}}", only("")), "--max-pods=1", "of memory, and the node has only"},
		{pod("p", only("limits: {memory: 1Mi, hugepages-4Ti: 4Ti}")), "--max-pods=1", "of hugepages-4Ti, and the node has only 0"},
		{pod("p", only("", "securityContext: {capabilities: {add: [cap_mknod]}}")), "--no-cgroups", "spec.containers[0].securityContext.capabilities.add[0]"},
		{pod("p", "hostPID: true", only("")), "--no-cgroups", "spec.hostPID: not supported by berth: with no cgroup"},
		{pod("p", "shareProcessNamespace: true", only("")), "--no-cgroups", "spec.shareProcessNamespace: not supported by berth: with no cgroup"},
		{fits, leaving(0), "the reserved cpu must be from 0 to less than"},
		{fits, "--reserved-memory=-1", "the reserved memory must be from 0"},
		{fits, "--reserved-memory=1GB", "--reserved-memory"},
		{fits, "--max-pods=-1", "--max-pods"},
		{fits, "--pod-max-pids=-1", "--pod-max-pids"},
		{fits, "--numa-policy=strict", "single-numa-node"},
		{fits, "--shared-cpus=0", "needs a --numa-policy"},
		{fits, "--shared-cpus=1-0", "--shared-cpus"},
	} {
		result := b.Run(c.manifest, "run", "--dry-run", c.flag, "-")
		equal(t, "the status with "+c.flag, result.Status, 2)
		contains(t, result.Stderr, c.says)
	}
}
