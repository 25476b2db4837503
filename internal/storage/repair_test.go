//go:build root

package storage_test

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage"
	"berth.io/berth/internal/testbed"
)

func TestAFailingDiskOfAnLVMPoolTakesNoVolumeAndARepairStillFindsItsOwn(t *testing.T) {
	testbed.TempOnDisk(t)
	disks := lvmDisks(t, 64, 16)
	n := newNode(t, lvmPool("", disks...))
	n.allocate("old", 32)
	n.run()
	n.fail(disks[0], disks[0].Path)
	n.awaitCapacity(16)
	if v := n.allocate("new", 8); v.Disk != string(ids(disks[1])[0]) {
		t.Errorf("the new volume is %+v", v)
	}
	if risks := n.View().Risks(); len(risks) != 1 || !slices.Equal(risks[0].Volumes, []string{"old"}) {
		t.Errorf("the risks are %+v", risks)
	}

	n.close()
	check(t, errors.Join(os.WriteFile(n.ledgerPath(), []byte("rubbish"), 0o600), os.Remove(filepath.Join(n.config.Root, "owners.json"))))
	repairs := must(storage.Repair(t.Context(), n.config, nil))
	for _, name := range []string{"old", "new"} {
		if want := (model.Repair{Subject: "volume " + name, Done: `found again in pool "p", for ns/` + name}); !slices.Contains(repairs, want) {
			t.Errorf("the repair did %+v, want %+v", repairs, want)
		}
	}
	n.recover()
}
