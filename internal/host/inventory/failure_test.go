//go:build root

package inventory_test

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/testbed"
)

func probeAll(t *testing.T, inv *inventory.Inventory, disks []inventory.Disk) []inventory.Verdict {
	verdicts := make([]inventory.Verdict, len(disks))
	inventory.SideBySide(disks, func(i int, d inventory.Disk) { verdicts[i] = inv.Probe(t.Context(), d) })
	return verdicts
}

func TestAnUnreadableDiskIsUnknownAndOthersGoOn(t *testing.T) {
	lower, healthy := testbed.NewDisk(t, 300*mib), testbed.NewDisk(t, mib)
	run("mkfs.xfs", "-q")(t, lower.Path)
	dir := mount(t, lower.Path, "xfs")
	dying := &testbed.Disk{File: dir + "/disk.img"}
	must(t, os.WriteFile(dying.File, make([]byte, 4*mib), 0o600))
	dying.Attach(t)
	defer testbed.Command(t, "losetup", "--detach", dying.Path)
	testbed.Command(t, "xfs_io", "-x", "-c", "shutdown", dir) // every read of the file now fails

	inv := inventory.New(inventory.Options{})
	v := probeAll(t, inv, []inventory.Disk{lookup(t, inv, dying.Path), lookup(t, inv, healthy.Path)})
	if v[0].State != inventory.Unknown || !strings.Contains(v[0].Reason, unix.EIO.Error()) || v[1].State != inventory.Free {
		t.Errorf("got %+v", v)
	}
}

func TestABrokenWipefsNeverMeansBlank(t *testing.T) {
	disk, inv := testbed.NewDisk(t, mib), inventory.New(inventory.Options{})
	for _, script := range []string{"exit 1", "kill -KILL $$", "echo nonsense", "echo {}"} {
		replaceWipefs(t, script)
		if v := inv.Probe(t.Context(), lookup(t, inv, disk.Path)); v.Cause != inventory.ProbeFailed || v.Takeable(true) {
			t.Errorf("%s: got %+v", script, v)
		}
	}
}

func TestAHungWipefsIsEndedAndTheDiskReleased(t *testing.T) {
	disk, inv := testbed.NewDisk(t, mib), inventory.New(inventory.Options{ProbeTimeout: 300 * time.Millisecond})
	replaceWipefs(t, "exec sleep 3600")
	d := lookup(t, inv, disk.Path)
	if v := inv.Probe(t.Context(), d); v.State != inventory.Unknown || v.Cause != inventory.ProbeHung {
		t.Errorf("got %+v", v)
	}
	testbed.Eventually(t, func() error {
		device, err := inv.Open(d)
		if err != nil {
			return err
		}
		return device.Close()
	})
}

func TestAShelfOfHungDisksHoldsUpNoOtherAndIsNotProbedTwice(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var started, timedOut, healthyProbes atomic.Int32
		revive := make(chan struct{})
		inv := inventory.New(inventory.Options{Inspect: func(ctx context.Context, d inventory.Disk) inventory.Verdict {
			if d.ID != "healthy" {
				started.Add(1)
				defer context.AfterFunc(ctx, func() { timedOut.Add(1) })()
				<-revive // as deaf to ctx as a read in the kernel
			} else if healthyProbes.Add(1) == 1 && timedOut.Load() > 0 {
				t.Error("the healthy disk waited for a hung one to time out")
			}
			return inventory.Verdict{State: inventory.Free}
		}})
		const shelf = 24
		var disks []inventory.Disk
		for i := range shelf {
			disks = append(disks, inventory.Disk{ID: model.DiskID(fmt.Sprint(i))})
		}
		disks = append(disks, inventory.Disk{ID: "healthy"})
		for range 2 {
			for i, v := range probeAll(t, inv, disks) {
				if i < shelf && v.Cause != inventory.ProbeHung || i == shelf && v.State != inventory.Free {
					t.Errorf("%s is %+v", disks[i].ID, v)
				}
			}
			if n := started.Load(); n != shelf {
				t.Errorf("%d probes started", n)
			}
		}
		close(revive)
		synctest.Wait()
		if v := inv.Probe(t.Context(), disks[0]); v.State != inventory.Free {
			t.Errorf("once it answers, it is %+v", v)
		}
	})
}

func TestProbesOfOneDiskDoNotFindEachOther(t *testing.T) {
	disk, inv := testbed.NewDisk(t, mib), inventory.New(inventory.Options{})
	d := lookup(t, inv, disk.Path)
	for _, v := range probeAll(t, inv, []inventory.Disk{d, d, d, d, d, d}) {
		if v.State != inventory.Free {
			t.Errorf("got %+v", v)
		}
	}
}

func TestADiskWhoseFileIsDeletedKeepsItsIDAndIsNotTaken(t *testing.T) {
	disk, inv := testbed.NewDisk(t, mib), inventory.New(inventory.Options{})
	id := lookup(t, inv, disk.Path).ID
	must(t, os.Remove(disk.File))
	d := lookup(t, inv, disk.Path)
	if v := inv.Probe(t.Context(), d); d.ID != id || v.Cause != inventory.Faulty {
		t.Errorf("%s is %+v", d.ID, v)
	}
}

// replaceWipefs puts a shell script in wipefs's place.
func replaceWipefs(t *testing.T, script string) {
	dir := t.TempDir()
	must(t, os.WriteFile(filepath.Join(dir, "wipefs"), []byte("#!/bin/sh\n"+script+"\n"), 0o755))
	t.Setenv("PATH", dir+":"+os.Getenv("PATH"))
}
