package pressure_test

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/testbed/berthnode"
)

// pretendMemory covers the test bed's own /proc/meminfo, and returns the way to say how many MiB are available.
func pretendMemory(t *testing.T, total int) (available func(int)) {
	file, err := os.Create(filepath.Join(t.TempDir(), "meminfo"))
	check(t, err)
	available = func(free int) {
		_, err := file.WriteAt(fmt.Appendf(nil, "MemTotal: %9d kB\nMemAvailable: %9d kB\n", total<<10, free<<10), 0)
		check(t, err)
	}
	available(total)
	check(t, unix.Mount(file.Name(), "/proc/meminfo", "", unix.MS_BIND, ""))
	t.Cleanup(func() {
		check(t, unix.Unmount("/proc/meminfo", unix.MNT_DETACH))
		check(t, file.Close())
	})
	return available
}

func TestMemoryIsTakenFromThePodOverItsRequest(t *testing.T) {
	const (
		inMemory = "{name: v, emptyDir: {medium: Memory}}"
		requests = "resources: {requests: {memory: 64Mi}}"
	)
	b := berthnode.New(t).Start("--min-free-memory=10%", "--pressure-period=1h")
	b.Apply(pod("within", inMemory, idle, requests) + pod("over", scratch, idle))
	b.Shell("within", "head -c 30000000 /dev/zero >/v/f")
	// dd keeps its block, since nothing reads it.
	b.Shell("over", "mkfifo /v/pipe; sleep 9999 </v/pipe >/dev/null 2>&1 & (dd if=/dev/zero bs=24M count=1 | { head -c 1 >/v/full; cat >/v/pipe; }) >/dev/null 2>&1 & "+
		"until [ -s /v/full ]; do sleep 0.1; done")
	within := b.AwaitPod("within", podspec.Ready)

	available := pretendMemory(t, 100)
	available(9)
	awaitEviction(t, b, "over", "low on memory, with 9Mi free of the 10Mi that it keeps; the pod was using 2", "requests 0")
	available(50)

	b.MustWith(pod("best-effort", scratch, idle), "apply", "-f", "-")
	b.AwaitPod("best-effort", func(pod *corev1.Pod) bool { return pod.Status.Reason == "NodePressure" })
	b.Apply(pod("burstable", scratch, idle, requests))
	untouched(t, b, within)
}
