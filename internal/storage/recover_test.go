//go:build root

package storage_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/testbed"
)

// rawHolder gives a disk to a raw volume whose data no probe would notice.
func rawHolder(n *node, disk *testbed.Disk) {
	must(n.Volumes.Create(n.t.Context(), placement.Demand{Name: "raw", Pool: "p"}))
	scribble(n.t, disk.Path)
}

func TestASecondCoreOnOneRootIsRefused(t *testing.T) {
	_, err := storage.Open(t.Context(), newNode(t).config)
	wantError(t, err, durable.ErrLocked)
}

func TestACorruptLedgerStopsEverythingAndWritesNothing(t *testing.T) {
	n, disk := nodeWithDisk(t, v1alpha1.AfterUseWipe)
	must(n.Volumes.Reserve(t.Context(), []placement.Demand{demand("v")}))
	n.close()
	damaged := bytes.ReplaceAll(must(os.ReadFile(n.ledgerPath())), []byte(`"ext4"`), []byte(`"ext3"`))
	check(t, os.WriteFile(n.ledgerPath(), damaged, 0o600))
	_, err := storage.Open(t.Context(), n.config)
	if wantError(t, err, ledger.ErrCorrupt); !strings.Contains(fmt.Sprint(err), n.ledgerPath()) || !bytes.Equal(damaged, must(os.ReadFile(n.ledgerPath()))) {
		t.Errorf("the ledger was changed, or is not named in %v", err)
	}
	wantZeros(t, disk.Path)

	check(t, os.Remove(n.ledgerPath()))
	n.open()
}

func TestAReimagedNodeGetsEveryVolumeBack(t *testing.T) {
	disk := testbed.NewDisk(t, diskBytes)
	pools := []v1alpha1.Pool{wholePool("p", v1alpha1.AfterUseWipe, disk), filePool("files", t.TempDir(), "")}
	n := newNode(t)
	n.close()
	n.config.Mirror = ledger.FileMirror(filepath.Join(t.TempDir(), "elsewhere"))
	n.open()
	n.setPools(pools...)
	rawHolder(n, disk)
	want := must(n.Volumes.Create(t.Context(), placement.Demand{Name: "file", Pool: "files", Class: "c", ClaimNamespace: "ns", ClaimName: "data", FSType: placement.Ext4}))
	n.close()

	check(t, os.RemoveAll(n.config.Root))
	n.open()
	n.setPools(pools...)
	want.Rebuilt, want.FillDue = true, true
	if got := must(n.Volumes.Get("file")); got != want || must(n.Volumes.Get("raw")).State != model.VolumeReady || len(n.View().Offers(plugin)) > 0 {
		t.Errorf("got %+v, want %+v; the disk is %+v", got, want, n.disk(disk))
	}
	wantData(t, disk.Path)
}

func TestAnOldCopyOfTheLedgerFreesNoHeldDisk(t *testing.T) {
	n, disk := nodeWithDisk(t, v1alpha1.AfterUseWipe)
	backup := must(os.ReadFile(n.ledgerPath()))
	rawHolder(n, disk)
	n.close()
	check(t, os.WriteFile(n.ledgerPath(), backup, 0o600))
	n.open()
	if d := n.disk(disk); d.Owner.Volume != "raw" {
		t.Errorf("the disk is %+v", d)
	}
}

func TestWithLedgerAndMirrorBothLostDisksAreSetAside(t *testing.T) {
	n, disk := nodeWithDisk(t, v1alpha1.AfterUseWipe)
	rawHolder(n, disk)
	n.close()
	mirror := filepath.Join(n.config.Root, "owners.json")
	check(t, errors.Join(os.Remove(n.ledgerPath()), os.WriteFile(mirror, []byte("{"), 0o600)))
	_, err := storage.Open(t.Context(), n.config)
	wantError(t, err, ledger.ErrCorrupt)

	check(t, os.Remove(mirror))
	n.open()
	_, err = n.Volumes.Create(t.Context(), demand("v"))
	if wantMisfit(t, err); n.disk(disk).State != model.DiskSetAside || len(n.findings()) != 1 {
		t.Errorf("the disk is %+v, and check finds %v", n.disk(disk), n.findings())
	}
	wantData(t, disk.Path)
	check(t, n.Disks.Wipes.Request(t.Context(), disk.Path, func(_, _ int64) {}))
	must(n.Volumes.Create(t.Context(), demand("v")))
}

type failingMirror struct {
	ledger.Mirror
	down atomic.Bool
}

var errDown = errors.New("the mirror is down")

func (m *failingMirror) Save(ctx context.Context, owners ledger.Owners) error {
	if m.down.Load() {
		return errDown
	}
	return m.Mirror.Save(ctx, owners)
}

func TestNoDiskIsUsedBeforeItsOwnerIsMirrored(t *testing.T) {
	claimed, limited := testbed.NewDisk(t, diskBytes), testbed.NewDisk(t, 2*diskBytes)
	n := newNode(t, wholePool("p", v1alpha1.AfterUseWipe, claimed, limited))
	n.close()
	mirror := &failingMirror{Mirror: ledger.FileMirror(filepath.Join(n.config.Root, "owners.json"))}
	n.config.Mirror = mirror
	n.open()
	mirror.down.Store(true)
	_, err := n.Volumes.Create(t.Context(), demand("v"))
	wantError(t, err, errDown)
	wantZeros(t, claimed.Path)
	n.wantRefused("pod", limited, errDown)

	mirror.down.Store(false)
	must(n.Volumes.Create(t.Context(), demand("v")))
	n.start("pod", limited)
}

func TestFilesThatBerthCannotAccountForAreLeftAlone(t *testing.T) {
	dir := t.TempDir()
	n := newNode(t, filePool("p", dir, ""))
	stray := filepath.Join(dir, "v.img")
	check(t, os.WriteFile(stray, []byte("precious"), 0o600))
	_, err := n.Volumes.Create(t.Context(), demand("v"))
	wantError(t, err, model.ErrConflict)
	check(t, n.Volumes.Delete(t.Context(), "v"))

	// It may also arrive between the reservation and the making.
	check(t, os.Rename(stray, stray+".away"))
	must(n.Volumes.Reserve(t.Context(), []placement.Demand{demand("v")}))
	check(t, os.Rename(stray+".away", stray))
	_, err = n.Volumes.Create(t.Context(), demand("v"))
	wantError(t, err, os.ErrExist)

	wantData(t, stray)
	if findings := n.findings(); len(findings) != 1 || !strings.Contains(findings[0].Problem, stray) {
		t.Errorf("check finds %v", findings)
	}
	check(t, os.Remove(stray))
}

func TestAVolumeWhoseFileIsAwayIsNeverMadeAgain(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "pool")
	n := newNode(t, filePool("p", dir, ""))
	must(n.Volumes.Create(t.Context(), demand("v")))
	scribble(t, filepath.Join(dir, "v.img"))
	n.close()
	check(t, os.Rename(dir, dir+".away"))
	n.open()

	must(n.Volumes.Create(t.Context(), demand("v")))
	_, err := n.Volumes.Create(t.Context(), demand("new"))
	wantMisfit(t, err)
	wantError(t, n.Volumes.Delete(t.Context(), "v"), model.ErrMissing)
	if state := must(n.View().Volumes())[0].State; state != model.VolumeMissing || len(n.findings()) != 1 {
		t.Errorf("the volume is %s, and check finds %v", state, n.findings())
	}
	check(t, os.Mkdir(dir, 0o700)) // As a mount point stays.
	wantError(t, n.Volumes.Delete(t.Context(), "v"), model.ErrMissing)
	check(t, os.Remove(dir))
	check(t, os.Rename(dir+".away", dir))
	wantData(t, filepath.Join(dir, "v.img"))

	n.close()
	check(t, os.Remove(filepath.Join(dir, "v.json")))
	n.open() // It writes the label again, which the closing check sees.
}
