//go:build root

package storage_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func TestAPoolWaitsForAFilesystemThatFstabLists(t *testing.T) {
	m, n := newMountable(t, "ext4"), at(t)
	directory := m.point + "/berth"
	m.unmount(directory)
	n.config.HostRoot = t.TempDir()
	check(t, os.MkdirAll(n.config.HostRoot+m.point, 0o755))
	check(t, os.Mkdir(n.config.HostRoot+"/etc", 0o755))
	check(t, os.WriteFile(n.config.HostRoot+"/etc/fstab", []byte("# A comment\nLABEL=root / ext4\nLABEL=data "+m.point+" ext4 nofail 0 2\n"), 0o600))
	n.open()
	n.setPools(filePool("p", directory, ""))
	_, err := n.Volumes.Create(t.Context(), claimFor("v", "first"))
	wantMisfit(t, err)

	m.mount()
	bind(t, m.point, n.config.HostRoot+m.point)
	must(n.Volumes.Create(t.Context(), claimFor("v", "first")))
}

func bind(t *testing.T, source, target string) {
	check(t, os.MkdirAll(target, 0o755))
	check(t, unix.Mount(source, target, "", unix.MS_BIND, ""))
	t.Cleanup(func() { check(t, unix.Unmount(target, 0)) })
}

func TestAnAgentEndsToSeeAFilesystemThatWasMountedOutsideItsContainer(t *testing.T) {
	m := newMountable(t, "ext4")
	directory := filepath.Join(m.point, "berth")
	n := holding(t, directory)
	m.unmount(directory)
	bind(t, directory, directory)
	n.config.HostRoot = t.TempDir()
	n.open()

	outside := mountable{t, m.device, n.config.HostRoot + m.point, m.fsType}
	check(t, os.MkdirAll(outside.point, 0o755))
	outside.mount()
	defer outside.unmount(outside.point)
	if err := n.Run(t.Context()); err == nil || !strings.Contains(err.Error(), directory) {
		t.Errorf("the agent ended with %v", err)
	}
}
