//go:build root

package storage_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/volumes"
	"berth.io/berth/internal/testbed"
)

func (n *node) reserveLocal(path string) error {
	check(n.t, os.MkdirAll(n.podDir("local"), 0o700))
	number, _ := blockdev.NumberAt(path)
	return n.Paths.Reserve(n.t.Context(), "local", number)
}

func (n *node) wantNoLocal(path string) {
	n.t.Helper()
	if err := n.reserveLocal(path); err == nil || !strings.Contains(err.Error(), "see berth disks") {
		n.t.Errorf("a local volume at %s: got %v, want a refusal", path, err)
	}
}

func TestALocalVolumeAndBerthNeverShareADevice(t *testing.T) {
	pooled, free := testbed.NewDisk(t, diskBytes), testbed.NewDisk(t, diskBytes)
	files := filePool("files", filepath.Join(t.TempDir(), "pool"), "1Gi")
	n := newNode(t, files, wholePool("p", v1alpha1.AfterUseWipe, pooled))
	raw := rawDemand("raw", 8)
	raw.Pool = "files"
	must(n.Volumes.Create(t.Context(), raw))
	lease := must(n.Volumes.Lock(t.Context(), "raw"))
	defer lease.Unlock()
	check(t, lease.Stage(t.Context(), volumes.Staging{}))
	defer func() { check(t, lease.Detach(t.Context())) }()
	device := must(lease.Device()).Path
	above := testbed.AttachLoop(t, device, 0)
	defer testbed.Command(t, "losetup", "--detach", above)
	for _, path := range []string{pooled.Path, device, above} {
		n.wantNoLocal(path)
	}

	check(t, n.reserveLocal(free.Path))
	n.setPools(files, wholePool("p", v1alpha1.AfterUseWipe, pooled, free))
	n.await(free, model.DiskForeign)
	check(t, n.reserveLocal(free.Path))
	n.end("local")
}
