package testbed

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/moby/sys/mountinfo"
	"github.com/prometheus/procfs"
)

// Leaks describes the mounts and loop devices under dir, and every process of
// the namespace but its first and the caller. It gives them five seconds to go,
// since the kernel frees loop devices lazily.
func Leaks(dir string) ([]string, error) {
	for deadline := time.Now().Add(5 * time.Second); ; time.Sleep(20 * time.Millisecond) {
		found, err := leaks(dir)
		if err != nil || len(found) == 0 || time.Now().After(deadline) {
			return found, err
		}
	}
}

// AssertNoLeaks fails the test if Leaks finds anything. It counts the processes
// of parallel tests too.
func AssertNoLeaks(t testing.TB, dir string) {
	t.Helper()
	found, err := Leaks(dir)
	if err != nil || len(found) > 0 {
		t.Errorf("left behind (error: %v):\n  %s", err, strings.Join(found, "\n  "))
	}
}

func leaks(dir string) (found []string, err error) {
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(dir))
	if err != nil {
		return nil, err
	}
	for _, m := range mounts {
		found = append(found, "mount "+m.Mountpoint)
	}
	for _, device := range LoopsUnder(dir) {
		found = append(found, "loop device "+device)
	}
	processes, err := procfs.AllProcs()
	if err != nil {
		return nil, err
	}
	for _, p := range processes {
		if argv, _ := p.CmdLine(); len(argv) > 0 && p.PID != 1 && p.PID != os.Getpid() {
			found = append(found, fmt.Sprintf("process %d %q", p.PID, argv))
		}
	}
	return found, nil
}
