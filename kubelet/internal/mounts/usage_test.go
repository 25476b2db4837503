//go:build root

package mounts_test

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"berth.io/berth/kubelet/internal/mounts"
)

func TestUsageCountsEachFileOnceAndNothingBeyondTheTree(t *testing.T) {
	const size = 1 << 20
	root := t.TempDir()
	at := func(name string) string { return filepath.Join(root, name) }
	if err := mounts.Tmpfs(root, 0, 0o700, nil); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = unix.Unmount(root, unix.MNT_DETACH) }) // The test bed reports a mount that stays.
	if err := errors.Join(
		os.MkdirAll(at("tree/deep/claim"), 0o700), os.Mkdir(at("outside"), 0o700), os.WriteFile(at("outside/data"), make([]byte, size), 0o600),
		os.WriteFile(at("tree/deep/file"), make([]byte, size), 0o600), os.Link(at("tree/deep/file"), at("tree/twin")),
		os.WriteFile(at("tree/sparse"), nil, 0o600), os.Truncate(at("tree/sparse"), 100*size),
		os.Symlink("../outside", at("tree/link")), unix.Mkfifo(at("tree/pipe"), 0o600),
		unix.Mount(at("outside"), at("tree/deep/claim"), "", unix.MS_BIND, ""),
	); err != nil {
		t.Fatal(err)
	}
	for name, want := range map[string][2]int64{"tree": {size, 6}, "tree/deep/claim": {}, "missing/tree": {}} {
		if bytes, inodes := mounts.Usage(t.Context(), at(name)); bytes != want[0] || inodes != want[1] {
			t.Errorf("%s has %d bytes and %d inodes, want %v", name, bytes, inodes, want)
		}
	}
}
