//go:build root

package storage_test

import (
	"bytes"
	"io"
	"os"
	"testing"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/archive"
	"berth.io/berth/internal/testbed"
)

type stream struct{ bytes.Buffer }

func (*stream) Close() error { return nil }

func (n *node) export(name string, withFreeBlocks bool) ([]byte, error) {
	var s stream
	err := n.Volumes.Export(n.t.Context(), name, withFreeBlocks, &s)
	return s.Bytes(), err
}

func (n *node) importAs(name, pool string, exported []byte) error {
	from := must(archive.NewReader(bytes.NewReader(exported)))
	demand := must(from.Fit(placement.Demand{Name: name, ClaimNamespace: "ns", ClaimName: name, Pool: pool, FSType: from.FSType, Encrypted: from.Encrypted}))
	_, err := n.Volumes.Import(n.t.Context(), demand, from, io.NopCloser(nil))
	return err
}

func TestAnExportInUseIsOneMoment(t *testing.T) {
	n := newNode(t, filePool("p", t.TempDir(), "1Gi"))
	n.run()
	must(n.Volumes.Create(t.Context(), placement.Demand{Name: "v", Pool: "p", Bytes: 64 * units.Mi, FSType: placement.Ext4}))
	scribe := startScribe(t, n.startPod("v"))
	scribe.goOn(t)
	least := scribe.written.Load()
	exported := must(n.export("v", false))
	scribe.goOn(t)
	check(t, n.importAs("copy", "p", exported))
	wantOneMoment(t, n.startPod("copy"), least)
}

func TestAnExportLeavesOutWhatItsDiskHadBefore(t *testing.T) {
	disk := testbed.NewDisk(t, 2*diskBytes)
	h := newHistory(t, wholePool("p", v1alpha1.AfterUseWipe, disk), placement.Demand{FSType: placement.Ext4})
	h.write(1)
	// mkfs has discarded all of a loop device, which a drive may not do.
	writeAt(t, disk.Path, 30*units.Mi)
	h.snapshot("s", "q")
	h.copyTo("s", "restored", "q")
	before := must(os.ReadFile(disk.Path))
	for _, name := range []string{"v", "s", "restored"} {
		exported := must(h.export(name, false))
		if bytes.Contains(exported, []byte("precious")) || !bytes.Contains(must(h.export(name, true)), []byte("precious")) {
			t.Errorf("the export of %s has its free blocks, or lacks them although they are asked for", name)
		}
		check(t, h.importAs("from-"+name, "q", exported))
		h.want("from-"+name, 1)
	}
	if !bytes.Equal(must(os.ReadFile(disk.Path)), before) || len(h.View().VolumeNames()) != 6 {
		t.Errorf("the disk has changed, or the volumes are %v", h.View().VolumeNames())
	}
}

func TestAnExportThatCannotLeaveOutFreeBlocksIsRefused(t *testing.T) {
	n := newNode(t, wholePool("p", v1alpha1.AfterUseWipe, testbed.NewDisk(t, 256*units.Mi), testbed.NewDisk(t, 256*units.Mi), testbed.NewDisk(t, 256*units.Mi)))
	n.run()
	for name, d := range map[string]placement.Demand{
		"no file pool": {FSType: placement.Ext4}, "encrypted": {FSType: placement.Ext4, Encrypted: true}, "btrfs": {FSType: placement.Btrfs},
	} {
		d.Name, d.Pool = name[:2], "p"
		must(n.Volumes.Create(t.Context(), d))
		exported, err := n.export(name[:2], false)
		wantMessage(t, err, name)
		testbed.WantEqual(t, "the bytes written", len(exported), 0)
		must(n.export(name[:2], true))
	}
}

func TestARawDiskIsImportedWholeOrNotAtAll(t *testing.T) {
	const size = diskBytes + 3*512
	target := testbed.NewDisk(t, size)
	h := newHistory(t, wholePool("p", v1alpha1.AfterUseWipe, testbed.NewDisk(t, size)), placement.Demand{})
	h.setPools(append(h.Pools(), wholePool("other", v1alpha1.AfterUseWipe, target))...)
	h.write(2)
	exported := must(h.export("v", false))
	wantError(t, h.importAs("copy", "other", exported[:len(exported)-1]), archive.ErrDamaged)
	_, err := h.Volumes.Get("copy")
	wantError(t, err, model.ErrNotFound)
	h.await(target, model.DiskPooled)
	wantZeros(t, target.Path)
	wantError(t, h.importAs("data", "q", exported), model.ErrConflict)
	for name, pool := range map[string]string{"copy": "other", "file": "q"} {
		check(t, h.importAs(name, pool, exported))
		h.want(name, 2)
	}
}
