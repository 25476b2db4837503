//go:build root

package blockdev_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/sysfstree"
)

func wantUsers(t *testing.T, node blockdev.Node, want string) {
	t.Helper()
	usage, err := machine.Users(t.Context(), node)
	must(t, err)
	if usage.String() != want {
		t.Errorf("got users %q, want %q", usage, want)
	}
	if !usage.Partial {
		t.Error("a private PID namespace passed for the whole machine")
	}
}

// containerNode makes a node for the device under another path, as a runtime does.
func containerNode(t *testing.T, node blockdev.Node) string {
	dir := t.TempDir()
	must(t, unix.Mount("tmpfs", dir, "tmpfs", 0, ""))
	t.Cleanup(func() { must(t, unix.Unmount(dir, unix.MNT_DETACH)) })
	must(t, unix.Mknod(dir+"/data", unix.S_IFBLK|0o600, int(unix.Mkdev(node.Number.Major, node.Number.Minor))))
	return dir + "/data"
}

func TestAProcessIsAUserUntilItEndsEvenByADeletedNode(t *testing.T) {
	_, node := filledDisk(t, mib)
	_, bystander := filledDisk(t, mib)
	file, err := os.Open(containerNode(t, node))
	must(t, err)
	tenant := exec.CommandContext(t.Context(), "cat")
	tenant.ExtraFiles = []*os.File{file}
	input, err := tenant.StdinPipe()
	must(t, err)
	output, err := tenant.StdoutPipe()
	must(t, err)
	must(t, tenant.Start())
	must(t, file.Close())
	must(t, os.Remove(file.Name()))
	_, err = input.Write([]byte("x"))
	must(t, err)
	_, err = output.Read(make([]byte, 1))
	must(t, err)

	wantUsers(t, node, fmt.Sprintf("process %d (cat)", tenant.Process.Pid))
	wantUsers(t, bystander, "")
	must(t, input.Close())
	must(t, tenant.Wait())
	wantUsers(t, node, "")
}

func TestAMappingIsAUseAfterItsDescriptorCloses(t *testing.T) {
	_, node := filledDisk(t, mib)
	fd, err := unix.Open(node.Path, unix.O_RDWR|unix.O_CLOEXEC, 0)
	must(t, err)
	mapping, err := unix.Mmap(fd, 0, 4096, unix.PROT_WRITE, unix.MAP_SHARED)
	must(t, err)
	must(t, unix.Close(fd))
	wantUsers(t, node, fmt.Sprintf("process %d (%s)", os.Getpid(), strings.TrimSpace(string(read(t, "/proc/self/comm")))))
	must(t, unix.Munmap(mapping))
	wantUsers(t, node, "")
}

func TestALoopDeviceOnTheDiskIsAUser(t *testing.T) {
	_, node := filledDisk(t, mib)
	path := containerNode(t, node)
	upper := testbed.AttachLoop(t, path, 0)
	defer testbed.Command(t, "losetup", "--detach", upper)
	must(t, os.Remove(path))
	wantUsers(t, node, filepath.Base(upper))
}

// The kernel that runs these tests may lack device-mapper and md, so the stack
// is a tree, and scripts record what dmsetup and mdadm are asked to do.
func TestRemoveHolders(t *testing.T) {
	for name, c := range map[string]struct {
		stack   func(*sysfstree.Tree)
		want    []string
		refusal string
	}{
		"nothing stacked": {func(*sysfstree.Tree) {}, nil, ""},
		"from the top down": {func(tree *sysfstree.Tree) {
			tree.Partition("sda", "sda1", 1)
			tree.Partition("sda", "sda2", 2)
			tree.Array("md0", "1f", "sda1", "sda2")
			tree.Mapper("dm-0", "--force", "CRYPT-x", "md0")
			tree.Mapper("dm-1", "vg-lv", "LVM-x", "dm-0")
		}, []string{"dmsetup remove --noudevsync --retry -- vg-lv", "dmsetup remove --noudevsync --retry -- --force", "mdadm --stop DEV/md0"}, ""},
		"none if one spans another disk": {func(tree *sysfstree.Tree) {
			tree.Mapper("dm-0", "own", "LVM-x", "sda")
			tree.Mapper("dm-1", "wide", "LVM-y", "sda", "sdb")
		}, nil, "dm-1 (wide) is stacked on the disk and also uses sdb"},
		"never a multipath map": {func(tree *sysfstree.Tree) { tree.Mapper("dm-0", "mpatha", "mpath-3", "sda") }, nil, "leaves alone"},
		"stops at one that is open": {func(tree *sysfstree.Tree) {
			tree.Mapper("dm-0", "lower", "LVM-x", "sda")
			tree.Mapper("dm-1", "open", "LVM-y", "dm-0")
		}, []string{"dmsetup remove --noudevsync --retry -- open"}, "dm-1 (open) is stacked on the disk and could not be removed"},
		"none on a disk that has changed": {func(tree *sysfstree.Tree) {
			tree.Mapper("dm-0", "vg-lv", "LVM-x", "sda")
			tree.Set("sda", "diskseq", "999")
		}, nil, blockdev.ErrChanged.Error()},
	} {
		t.Run(name, func(t *testing.T) {
			bin, tree := t.TempDir(), sysfstree.New(t)
			must(t, os.WriteFile(bin+"/log", nil, 0o600))
			for _, name := range []string{"dmsetup", "mdadm"} {
				script := "#!/bin/sh\necho " + name + ` "$@" >>"${0%/*}/log"` + "\n" + `[ "$5" != open ]` + "\n"
				must(t, os.WriteFile(filepath.Join(bin, name), []byte(script), 0o755))
			}
			t.Setenv("PATH", bin)
			tree.SAS(sysfstree.Disk{Name: "sda"})
			tree.SAS(sysfstree.Disk{Name: "sdb"})
			host := blockdev.Host{Sys: tree.Sys, Dev: tree.Dev, Proc: tree.Proc}
			node := nodeOf(t, host, "sda")
			c.stack(tree)
			err := host.RemoveHolders(t.Context(), node)
			if (err != nil) != (c.refusal != "") || err != nil && !strings.Contains(err.Error(), c.refusal) {
				t.Errorf("got %v, want %q", err, c.refusal)
			}
			log := strings.ReplaceAll(string(read(t, bin+"/log")), tree.Dev, "DEV")
			if got := strings.FieldsFunc(log, func(r rune) bool { return r == '\n' }); !slices.Equal(got, c.want) {
				t.Errorf("ran %q, want %q", got, c.want)
			}
		})
	}
}
