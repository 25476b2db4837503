//go:build root

package numa_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"berth.io/berth/kubelet/internal/numa"
)

func TestADeviceIsWhereItsHardwareIs(t *testing.T) {
	sys, dev := t.TempDir(), t.TempDir()
	put := func(file, text string) {
		check(t, os.MkdirAll(filepath.Dir(sys+file), 0o755))
		if target, link := strings.CutPrefix(text, "->"); link {
			check(t, os.Symlink(sys+target, sys+file))
		} else {
			check(t, os.WriteFile(sys+file, []byte(text+"\n"), 0o644))
		}
	}
	for file, text := range map[string]string{
		"/pci/a/numa_node": "0", "/pci/a/host/sda/sda1/partition": "1",
		"/pci/b/numa_node": "1", "/pci/b/nvme/nvme0/transport": "pcie", "/pci/c/numa_node": "-1", "/pci/c/vda/size": "1",
		"/virtual/nvme-subsys0/nvme0": "->/pci/b/nvme/nvme0", "/virtual/nvme-subsys0/nvme0n1/size": "1",
		"/virtual/dm-0/slaves/sda1": "->/pci/a/host/sda/sda1", "/virtual/dm-0/slaves/nvme0n1": "->/virtual/nvme-subsys0/nvme0n1",
		"/virtual/loop0/loop/backing_file": dev + "/nvme0n1", "/virtual/loop1/loop/backing_file": dev + "/loop1",
	} {
		put(file, text)
	}
	devices := []struct {
		dir  string
		want []int
	}{
		{"/pci/a/host/sda/sda1", []int{0}}, {"/virtual/nvme-subsys0/nvme0n1", []int{1}}, {"/pci/c/vda", nil},
		{"/virtual/dm-0", []int{0, 1}}, {"/virtual/loop0", []int{1}}, {"/virtual/loop1", nil},
	}
	for minor, d := range devices {
		node := filepath.Join(dev, filepath.Base(d.dir))
		check(t, unix.Mknod(node, unix.S_IFBLK, int(unix.Mkdev(240, uint32(minor)))))
		put(fmt.Sprint("/dev/block/240:", minor), "->"+d.dir)
		if got := numa.Locate(sys, node); !slices.Equal(got, d.want) {
			t.Errorf("%s is on %v, want %v", d.dir, got, d.want)
		}
	}
}
