//go:build vm

package resources_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
	"berth.io/berth/internal/testbed/guest/wire"
)

// set writes to a file of the guest's kernel, until the test ends.
func set(t *testing.T, file, value string) {
	t.Helper()
	if !wire.InGuest() {
		t.Fatal("this test changes the kernel, so it runs only in the guest")
	}
	old := read(t, file)
	check(t, os.WriteFile(file, []byte(value), 0))
	t.Cleanup(func() { check(t, os.WriteFile(file, []byte(old), 0)) })
}

// newBerth runs a copy of the binary, which starts much sooner from the guest's own disk than from the host's.
func newBerth(t *testing.T) *berthnode.Berth {
	binary := filepath.Join(t.TempDir(), "berth")
	testbed.Command(t, "cp", berthnode.Binary(t), binary)
	t.Setenv("BERTH_BINARY", binary)
	return berthnode.New(t)
}

func read(t *testing.T, path ...string) string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(path...))
	check(t, err)
	return strings.TrimSpace(string(text))
}

// has compares a cgroup's files, each written "name=content".
func has(t *testing.T, dir string, files ...string) {
	t.Helper()
	for _, file := range files {
		name, want, _ := strings.Cut(file, "=")
		equal(t, dir+"/"+name, read(t, dir, name), want)
	}
}

func one(t *testing.T, pattern string) string {
	t.Helper()
	found, err := filepath.Glob(pattern)
	if err != nil || len(found) != 1 {
		t.Fatalf("%s matches %v (%v)", pattern, found, err)
	}
	return found[0]
}

func none(t *testing.T, pattern string) {
	t.Helper()
	if found, _ := filepath.Glob(pattern); len(found) > 0 {
		t.Errorf("left behind: %v", found)
	}
}

// inside runs a script in a container, which a berth that has just started may not have adopted yet.
func inside(t *testing.T, b *berthnode.Berth, pod, container, script string) string {
	t.Helper()
	var result berthnode.Result
	testbed.Eventually(t, func() error {
		if result = b.Run("", "exec", pod, "-c", container, "--", "sh", "-ec", script); result.Status != 0 {
			return fmt.Errorf("%s in %s: %s", script, pod, result.Stderr)
		}
		return nil
	})
	return strings.Join(strings.Fields(result.Stdout), " ")
}

const tops = "/sys/fs/cgroup/kubepods*"

func containerID(pod *corev1.Pod) string {
	return strings.TrimPrefix(pod.Status.ContainerStatuses[0].ContainerID, "containerd://")
}

func hugePagesOn(node int) string {
	return fmt.Sprintf("/sys/devices/system/node/node%d/hugepages/hugepages-2048kB/nr_hugepages", node)
}

func claim(name, spec string) string {
	return fmt.Sprintf("---\n{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: %s}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 16Mi}}, %s}}\n", name, spec)
}

const (
	guaranteed = "limits: {cpu: 500m, memory: 64Mi}"
	// hog holds more memory than any pod here may have.
	hog = "dd if=/dev/zero of=/dev/null bs=100M count=1"
)

func oomKilled(t *testing.T, b *berthnode.Berth, name string) {
	t.Helper()
	ended := b.AwaitPod(name, func(pod *corev1.Pod) bool { return pod.Status.Phase == corev1.PodFailed })
	state := ended.Status.ContainerStatuses[0].State.Terminated
	equal(t, "how "+name+" ended", fmt.Sprint(state.Reason, " ", state.ExitCode), "OOMKilled 137")
}

func TestGuestEnforcesLimits(t *testing.T) {
	set(t, hugePagesOn(0), "8")
	node := newBerth(t).Start("--reserved-cpu=500m", "--reserved-memory=256Mi", "--pod-max-pids=40")
	node.Apply(pod("guaranteed", only(guaranteed)) + pod("besteffort", only("")) +
		pod("burstable", "resources: {limits: {memory: 128Mi}}", only("requests: {cpu: 250m, memory: 100Mi}, limits: {cpu: 1}")))
	top := one(t, tops)
	run := func(name string, test func(*testing.T, *berthnode.Berth)) {
		t.Run(name, func(t *testing.T) { test(t, node.For(t)) })
	}

	run("by class", func(t *testing.T, b *berthnode.Berth) {
		var total int64
		_, err := fmt.Sscanf(read(t, "/proc/meminfo"), "MemTotal: %d", &total)
		check(t, err)
		has(t, top, "cpu.weight=59", fmt.Sprint("memory.max=", total<<10-(256+16)<<20))
		has(t, top+"/besteffort", "cpu.weight=1")
		has(t, top+"/burstable", "cpu.weight=10")
		for _, c := range []struct {
			name, class, score string
			files              []string
		}{
			{"guaranteed", "", "-997", []string{"cpu.max=50000 100000", "memory.max=67108864", "memory.swap.max=0"}},
			{"burstable", "burstable", fmt.Sprint(1000 - 1000*100<<10/total), []string{"cpu.max=100000 100000", "memory.max=134217728"}},
			{"besteffort", "besteffort", "1000", []string{"cpu.max=max 100000", "memory.max=max", "cpu.weight=1"}},
		} {
			p := b.AwaitPod(c.name, running)
			dir := filepath.Join(top, c.class, "pod"+string(p.UID))
			has(t, dir, append(c.files, "pids.max=40", "hugetlb.2MB.max=0")...)
			has(t, filepath.Join(dir, containerID(p)), append(c.files, "memory.oom.group=1")...)
			equal(t, "the score of "+c.name, b.Shell(c.name, "cat /proc/1/oom_score_adj"), c.score)
		}
	})

	run("out of memory", func(t *testing.T, b *berthnode.Berth) {
		for i := range 3 {
			submit(b, pod(fmt.Sprint("hog", i), "restartPolicy: Never", "containers: ["+container("main", hog, "limits: {memory: 16Mi}")+"]"))
		}
		for i := range 3 {
			oomKilled(t, b, fmt.Sprint("hog", i))
		}
	})

	run("out of processes", func(t *testing.T, b *berthnode.Berth) {
		result := b.Run("", "exec", "besteffort", "--", "sh", "-c", "for i in $(seq 50); do sleep 999 >/dev/null 2>&1 & done")
		contains(t, result.Stderr, "can't fork")
	})

	run("huge pages", func(t *testing.T, b *berthnode.Berth) {
		b.Apply(pod("huge", "volumes: [{name: v, emptyDir: {medium: HugePages}}]",
			only("limits: {memory: 32Mi, hugepages-2Mi: 4Mi}", "volumeMounts: [{name: v, mountPath: /v}]")))
		b.Shell("huge", "fallocate -l 4M /v/a; ! fallocate -l 2M /v/b")
		p := b.AwaitPod("huge", running)
		dir := top + "/burstable/pod" + string(p.UID)
		has(t, dir, "hugetlb.2MB.max=4194304", "hugetlb.2MB.current=4194304")
		has(t, filepath.Join(dir, containerID(p)), "hugetlb.2MB.max=4194304")
		submit(b, pod("more", only("limits: {memory: 32Mi, hugepages-2Mi: 14Mi}")))
		b.AwaitPod("more", waitingFor("OutOfhugepages-2Mi"))
		b.Must("delete", "pod", "more", "huge")
	})

	run("devices and I/O", func(t *testing.T, b *berthnode.Berth) {
		other := testbed.NewDisk(t, 16<<20)
		number := strings.ReplaceAll(read(t, "/sys/block", filepath.Base(other.Path), "dev"), ":", " ")
		b.Apply("{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: slow}, provisioner: csi.berth.io, parameters: {pool: default, writeIOPS: '20'}}\n" +
			claim("raw", "volumeMode: Block, storageClassName: slow") +
			pod("fenced", "volumes: [{name: v, persistentVolumeClaim: {claimName: raw}}]",
				only("", "volumeDevices: [{name: v, devicePath: /dev/own}], securityContext: {capabilities: {add: [MKNOD]}}")))
		contains(t, b.Shell("fenced", "mknod /dev/other b "+number+"; ! head -c 1 /dev/other 2>&1"), "Operation not permitted")

		var major, minor int
		_, err := fmt.Sscanf(b.Shell("fenced", "dd if=/dev/zero of=/dev/own bs=4k count=5 oflag=direct; stat -c '%t %T' /dev/own"), "%x %x", &major, &minor)
		check(t, err)
		has(t, top, fmt.Sprintf("io.max=%d:%d rbps=max wbps=max riops=max wiops=20", major, minor))
		contains(t, read(t, top, "io.stat"), fmt.Sprintf("%d:%d ", major, minor), "wios=5")
		if said := b.Must("check"); strings.Contains(said, "not enforced") {
			t.Error(said)
		}
	})

	node.Must("delete", "pod", "burstable", "guaranteed")
	none(t, top+"/pod*")
	none(t, top+"/burstable/pod*")
	has(t, top+"/burstable", "cpu.weight=1")
	node.Stop()
	none(t, tops)
}

func TestGuestPodsWithoutCgroupsOutliveARestartWithThem(t *testing.T) {
	b := newBerth(t).Start("--no-cgroups")
	b.Apply(pod("p", only(guaranteed)))
	id := containerID(b.AwaitPod("p", running))
	b.Detach()
	b.Start()
	contains(t, inside(t, b, "p", "main", "mknod /dev/disk b 7 0 2>&1 || true"), "Operation not permitted")
	equal(t, "the container", containerID(b.AwaitPod("p", running)), id)
	contains(t, b.Log(), "stop the node and start it again")
	none(t, tops)

	b.Stop()
	b.Start()
	equal(t, "the limit", inside(t, b, "p", "main", "cat /sys/fs/cgroup/memory.max"), "67108864")
}
