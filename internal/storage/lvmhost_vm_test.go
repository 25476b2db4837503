//go:build vm

package storage_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/lvm2"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/volumes"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/guest/wire"
)

func logicalVolume(g lvm2.Group, volume string) lvm2.Volume {
	for _, lv := range g.Volumes {
		if slices.Contains(lv.Tags, "berth.volume="+volume) {
			return lv
		}
	}
	return lvm2.Volume{}
}

func TestLVMDrainsADiskWithASecondNameOntoMultipathAndTheHostActivatesNothing(t *testing.T) {
	disks := lvmDisks(t, 40)
	check(t, os.Symlink(disks[0].Path, "/dev/sdf"))
	defer os.Remove("/dev/sdf")
	t.Cleanup(func() {
		testbed.Deactivate(t, &testbed.Disk{Path: wire.MultipathDisk})
		cover(t, wire.MultipathDisk, 0, 128)
	})
	p := lvmPool("thin: {}", disks...)
	n := newNode(t, p)
	n.allocate("v", 8)
	cover(t, n.stageLogical("v"), 'a', 8)
	p = *p.DeepCopy()
	p.Spec.Disks.Paths = append(p.Spec.Disks.Paths, wire.MultipathDisk)
	n.setPools(p)
	n.drain(disks[0])

	n.close()
	testbed.Deactivate(t, &testbed.Disk{Path: wire.MultipathDisk})
	testbed.Command(t, "lvm", "vgchange", "--activate", "ay")
	if holders := holdersOf(wire.MultipathDisk); len(holders) > 0 {
		t.Errorf("the host has activated %v", holders)
	}
	n.open()
	wantCovered(t, n.stageLogical("v"), 'a', 8, 0)
}

// slowThinCheck has thin_check wait, with the metadata open, until finish is called.
func slowThinCheck(t *testing.T) (finish func()) {
	dir := t.TempDir()
	script := "#!/bin/sh\nfor device; do :; done\n{ while [ -e \"$0.wait\" ]; do sleep 1; done; } <\"$device\"\nexec thin_check \"$@\"\n"
	check(t, errors.Join(
		os.WriteFile(dir+"/check", []byte(script), 0o755),
		os.WriteFile(dir+"/check.wait", nil, 0o600),
		os.WriteFile(dir+"/lvm.conf", fmt.Appendf(nil, "global { thin_check_executable=%q }", dir+"/check"), 0o600),
	))
	t.Setenv("LVM_SYSTEM_DIR", dir)
	finish = func() { _ = os.Remove(dir + "/check.wait") } // It may be called again.
	t.Cleanup(finish)
	return finish
}

func TestLVMLetsASlowThinCheckFinishAndOtherPoolsGoOn(t *testing.T) {
	disks := lvmDisks(t, 40, 40)
	other := lvmPool("", disks[1])
	other.Name = "other"
	n := newNode(t, lvmPool("thin: {}", disks[0]), other)
	n.allocate("v", 8)
	cover(t, n.stageLogical("v"), 'a', 8)
	n.close()
	testbed.Deactivate(t, disks...)

	finish, tool := slowThinCheck(t), toolOn(disks[:1])
	n.open()
	n.run()
	// This waits for the group's lock for longer than its deadline.
	tool.Deadline = 10 * time.Second
	outlasted, read := time.After(tool.Deadline*3/2), make(chan error)
	go func() {
		_, err := tool.Report(t.Context())
		read <- err
	}()
	d := demand("elsewhere")
	d.Pool = "other"
	must(n.Volumes.Create(t.Context(), d))
	if problem := n.capacity().Problem; !strings.Contains(problem, "thin_check") {
		t.Errorf("the pool's problem is %q", problem)
	}
	lease := must(n.Volumes.Lock(t.Context(), "v"))
	wantMessage(t, lease.Stage(t.Context(), volumes.Staging{}), "thin_check")
	lease.Unlock()

	<-outlasted
	finish()
	check(t, <-read)
	n.awaitCapacity(24)
	wantCovered(t, n.stageLogical("v"), 'a', 8, 0)
}

func TestLVMNeverGivesAVolumeSectorsThatItsContentCannotBeReadWith(t *testing.T) {
	disks := lvmDisks(t, 120, 120, 40)
	for _, d := range disks[1:] {
		testbed.Command(t, "losetup", "--sector-size", "4096", d.Path)
	}
	small, large := lvmPool("", disks[0]), lvmPool("thin: {}", disks[1])
	large.Name = "large"
	n := newNode(t, small, large)
	n.setPools(lvmPool("", disks[0], disks[2]), large)
	if d := n.disk(disks[2]); !strings.Contains(d.Reason, "sectors have 4096 bytes") {
		t.Errorf("a disk with other sectors is %s: %s", d.State, d.Reason)
	}
	wantZeros(t, disks[2].Path)
	n.setPools(small, large)

	for from, to := range map[string]string{"p": "large", "large": "p"} {
		source := must(n.Volumes.Create(t.Context(), placement.Demand{Name: "raw-" + from, Pool: from, Bytes: 4 * units.Mi}))
		_, err := n.Volumes.Create(t.Context(), must(placement.Demand{Name: "clone", Pool: to, Bytes: 4 * units.Mi}.From(source.Origin())))
		wantError(t, err, model.ErrInvalid)

		d := placement.Demand{Name: "from-" + from, Pool: from, Bytes: 32 * units.Mi, FSType: placement.Ext4, Encrypted: true}
		source = must(n.Volumes.Create(t.Context(), d))
		n.stageWithKey(d.Name)
		cover(t, filepath.Join(n.dir, d.Name, "data"), 'a', 1)
		check(t, n.unstage(d.Name))
		d.Name, d.Pool = "to-"+to, to
		must(n.Volumes.Create(t.Context(), must(d.From(source.Origin()))))
		n.stageWithKey(d.Name)
		wantCovered(t, filepath.Join(n.dir, d.Name, "data"), 'a', 1, 0)
		check(t, n.unstage(d.Name))
	}
}
