//go:build root

package mounts_test

import (
	"errors"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/host/teardown"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/kubelet/internal/mounts"
)

func TestMain(m *testing.M) { testbed.Main(m) }

func must(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

// treeWithMount binds a directory of the same filesystem inside a tree, where device numbers cannot tell.
func treeWithMount(t *testing.T) (tree, theirs string) {
	tree, source := t.TempDir(), t.TempDir()
	must(t, os.WriteFile(source+"/rows", nil, 0o600), os.MkdirAll(tree+"/a/b", 0o700), unix.Mount(source, tree+"/a/b", "", unix.MS_BIND, ""))
	t.Cleanup(func() { must(t, teardown.DetachBelow(tree)) })
	return tree, source + "/rows"
}

func TestRemoveAllStopsAtAMount(t *testing.T) {
	tree, theirs := treeWithMount(t)
	for _, path := range []string{tree, tree + "/a/b"} {
		if err := mounts.RemoveAll(path); err == nil || !strings.Contains(err.Error(), "a/b: something is still mounted") {
			t.Errorf("%s: got %v", path, err)
		}
	}
	must(t, teardown.DetachBelow(tree), mounts.RemoveAll(tree), mounts.RemoveAll(tree), unix.Access(theirs, unix.F_OK))
	if _, err := os.Lstat(tree); err == nil {
		t.Error("the tree is still there")
	}
}

func TestSetGroupPassesOverAMount(t *testing.T) {
	tree, theirs := treeWithMount(t)
	var stat unix.Stat_t
	must(t, mounts.SetGroup(t.Context(), tree, 7), unix.Stat(theirs, &stat))
	if has, err := mounts.HasGroup(tree+"/a", 7); !has || err != nil || stat.Gid != 0 {
		t.Errorf("the tree is regrouped: %t, %v; the mounted file's group is %d", has, err, stat.Gid)
	}
}

func TestDetachBelowReachesHiddenMountsAndSparesOneDirectory(t *testing.T) {
	tree, _ := treeWithMount(t)
	must(t, mounts.Tmpfs(tree+"/a", 0, 0o700, nil), mounts.Tmpfs(tree+"/a", 0, 0o700, nil))
	must(t, os.MkdirAll(tree+"/spare/c", 0o700), mounts.Tmpfs(tree+"/spare/c", 0, 0o700, nil))
	must(t, teardown.DetachBelow(tree, "spare"))
	for path, want := range map[string]bool{"/a": false, "/a/b": false, "/spare/c": true, "/no/such": false} {
		if got, err := mounts.IsMounted(tree + path); got != want || err != nil {
			t.Errorf("%s is mounted: %t, %v", path, got, err)
		}
	}
}
