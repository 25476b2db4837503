//go:build vm

package storage_test

import (
	"os"
	"path/filepath"
	"testing"

	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/volumes"
	"berth.io/berth/internal/testbed"
)

func TestAKilledEncryptionIsFinishedAndNeverRepeatedOverData(t *testing.T) {
	eachPoint(t, "file", []failpoint.Point{failpoint.StageEncrypted, failpoint.StageFormatted, failpoint.StageSealed}, func(n *node, point failpoint.Point, _ *testbed.Disk) {
		t, path := n.t, filepath.Join(n.dir, "v")
		use := func(do func()) {
			lease := must(n.Volumes.Lock(t.Context(), "v"))
			defer lease.Unlock()
			check(t, lease.Stage(t.Context(), volumes.Staging{Path: path, Key: "key"}))
			do()
			check(t, filesystem.Unmount(path))
			check(t, lease.Detach(t.Context()))
		}
		must(n.Volumes.Create(t.Context(), placement.Demand{Name: "v", Pool: "p", FSType: placement.Ext4, Encrypted: true}))
		n.crash(point, "stage", "v")
		unformatted := must(os.ReadFile(n.ledgerPath()))
		n.open()
		use(func() { check(t, os.WriteFile(path+"/data", []byte("precious"), 0o600)) })

		// An old copy of the ledger says that it was never formatted.
		n.close()
		check(t, os.WriteFile(n.ledgerPath(), unformatted, 0o600))
		n.open()
		use(func() { wantData(t, path+"/data") })
	})
}

func TestAnEncryptedWholeDiskIsNotDeletedWhileItIsStaged(t *testing.T) {
	disk := testbed.NewDisk(t, 4*diskBytes)
	n := newNode(t, wholePool("p", "Wipe", disk))
	path := filepath.Join(n.dir, "v")
	must(n.Volumes.Create(t.Context(), placement.Demand{Name: "v", Pool: "p", FSType: placement.Ext4, Encrypted: true}))
	lease := must(n.Volumes.Lock(t.Context(), "v"))
	check(t, lease.Stage(t.Context(), volumes.Staging{Path: path, Key: "key"}))
	lease.Unlock()
	wantError(t, n.Volumes.Delete(t.Context(), "v"), model.ErrInUse)
	wantError(t, n.Volumes.Disown(t.Context(), "v"), model.ErrInUse)

	check(t, filesystem.Unmount(path))
	lease = must(n.Volumes.Lock(t.Context(), "v"))
	check(t, lease.Detach(t.Context()))
	lease.Unlock()
	check(t, n.Volumes.Delete(t.Context(), "v"))
	n.await(disk, model.DiskPooled)
}

func TestAnEncryptedFilesystemIsRepairedBeforeItIsMounted(t *testing.T) {
	disk := testbed.NewDisk(t, 4*diskBytes)
	n := newNode(t, wholePool("p", "Wipe", disk))
	path := filepath.Join(n.dir, "v")
	must(n.Volumes.Create(t.Context(), placement.Demand{Name: "v", Pool: "p", FSType: placement.Ext4, Encrypted: true}))
	lease := must(n.Volumes.Lock(t.Context(), "v"))
	defer lease.Unlock()
	use := func(mounted func(), unlocked func(plain string)) {
		check(t, lease.Stage(t.Context(), volumes.Staging{Path: path, Key: "key"}))
		mounted()
		check(t, filesystem.Unmount(path))
		unlocked(must(lease.Device()).Path)
		check(t, lease.Detach(t.Context()))
	}
	use(func() { check(t, os.WriteFile(path+"/data", []byte("precious"), 0o600)) }, func(plain string) {
		block := testbed.Command(t, "debugfs", "-R", "bmap /data 0", plain)
		for _, request := range []string{"freeb " + block[:len(block)-1], "ssv state 3"} {
			testbed.Command(t, "debugfs", "-w", "-R", request, plain)
		}
	})
	use(func() { wantData(t, path+"/data") }, func(plain string) { testbed.Command(t, "e2fsck", "-fn", plain) })
}
