package dra_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
)

func TestAClaimsFilesystemIsClearedOfMountsAndRepaired(t *testing.T) {
	disk := testbed.NewDisk(t, diskBytes)
	b := berthnode.New(t).Start()
	b.Apply(documents(pool("Wipe", disk), claim("files", devices("mountPath: /data")), pod("p", "resourceClaimName: files")))
	b.Shell("p", "echo kept > /data/note; mkdir /data/f")
	inside, err := filepath.Glob(filepath.Join(b.Root, "kubelet/plugins/*/mounts/*/*/data/f"))
	check(t, err)
	daemon, err := unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC, 0)
	check(t, err)
	defer unix.Close(daemon)
	check(t, unix.Mount("stuck", inside[0], "fuse", 0, fmt.Sprintf("fd=%d,rootmode=40000,user_id=0,group_id=0", daemon)))
	testbed.Command(t, "fsfreeze", "--freeze", filepath.Dir(inside[0]))
	b.Stop()
	if _, err := os.Stat("/sys/fs/ext4/" + filepath.Base(disk.Path)); err == nil {
		t.Fatal("the kernel still has the filesystem")
	}

	block := strings.TrimSpace(testbed.Command(t, "debugfs", "-R", "bmap /data/note 0", disk.Path))
	for _, request := range []string{"freeb " + block, "ssv state 3"} {
		testbed.Command(t, "debugfs", "-w", "-R", request, disk.Path)
	}
	contains(t, b.Run("", "check").Stdout, "its filesystem has errors")
	b.Start()
	testbed.Eventually(t, func() error {
		if result := b.Run("", "exec", "p", "--", "cat", "/data/note"); result.Stdout != "kept\n" {
			return fmt.Errorf("the pod read %+v", result)
		}
		return nil
	})
	b.Stop()
	testbed.Command(t, "e2fsck", "-fn", disk.Path)
}
