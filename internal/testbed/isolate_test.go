//go:build root

package testbed_test

import (
	"errors"
	"net"
	"os"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m) }

func TestTheMachineIsOutOfReach(t *testing.T) {
	for _, path := range []string{"/proc/sys/kernel/hostname", "/sys/fs/cgroup"} {
		var stat unix.Statfs_t
		if err := unix.Statfs(path, &stat); err != nil || stat.Flags&unix.ST_RDONLY == 0 {
			t.Errorf("%s is not read-only (%v)", path, err)
		}
	}
	if os.Getppid() != 1 {
		t.Errorf("the parent is process %d, want 1", os.Getppid())
	}
	links, err := net.Interfaces()
	up := slices.DeleteFunc(links, func(l net.Interface) bool { return l.Flags&net.FlagUp == 0 })
	if err != nil || len(up) != 1 || up[0].Name != "lo" {
		t.Errorf("the links that are up are %v (%v), want only lo", up, err)
	}
}

func TestADiskIsSeenUntilItIsDetached(t *testing.T) {
	disk := testbed.NewDisk(t, 1<<20)
	if got := testbed.LoopsUnder(os.TempDir()); !slices.Equal(got, []string{disk.Path}) {
		t.Errorf("loop devices: %v, want %s", got, disk.Path)
	}
	disk.Detach(t)
	testbed.Eventually(t, func() error {
		if len(testbed.LoopsUnder(os.TempDir())) > 0 {
			return errors.New("still attached")
		}
		return nil
	})
}
