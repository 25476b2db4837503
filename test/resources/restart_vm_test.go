//go:build vm

package resources_test

import (
	"strings"
	"testing"
)

func TestGuestAppliesChangedFlagsAndKeepsItsPods(t *testing.T) {
	b := newBerth(t).Start("--no-cgroups")
	// keeps restarts berth with those flags, which restart containerd under a pod.
	keeps := func(name string, flags ...string) {
		t.Helper()
		id, restarts := containerID(b.AwaitPod(name, running)), strings.Count(b.Log(), "restarting containerd")
		b.Shell(name, "touch /tmp/same")
		b.Detach()
		b.Start(flags...)
		equal(t, "containerd's restarts", strings.Count(b.Log(), "restarting containerd"), restarts+1)
		inside(t, b, name, "main", "test -e /tmp/same")
		equal(t, "the container", containerID(b.AwaitPod(name, running)), id)
	}
	const runc = "--runtime-handler=runc=/usr/sbin/runc"
	b.Apply(pod("bare", only("")))
	keeps("bare", "--no-cgroups", runc)
	b.Must("delete", "pod", "bare")

	b.Detach()
	b.Start(runc)
	contains(t, b.Log(), "the use of cgroups")
	b.Apply("{apiVersion: node.k8s.io/v1, kind: RuntimeClass, metadata: {name: other}, handler: runc}\n" +
		pod("limited", "runtimeClassName: other", only("limits: {memory: 64Mi}")))
	one(t, b.Root+"/containerd/state/oci-*/k8s.io/"+containerID(b.AwaitPod("limited", running))+"/state.json")
	keeps("limited", "--no-cgroups")
	contains(t, b.Log(), "--no-cgroups is not in effect")
	equal(t, "the limit", inside(t, b, "limited", "main", "cat /sys/fs/cgroup/memory.max"), "67108864")
}
