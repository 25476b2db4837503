//go:build root

package storage_test

import (
	"os"
	"testing"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/host/lvm2"
	"berth.io/berth/internal/storage/report"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/guest/wire"
)

// rigOf runs a real node with that pool.
func rigOf(t *testing.T, p v1alpha1.Pool) *rig {
	n := newNode(t, p)
	r := &rig{t: t, view: func() *report.View { return n.View() }, resizable: p.Spec.Whole == nil}
	r.restart = func(loseLedger bool) {
		if n.close(); loseLedger {
			check(t, os.Remove(n.ledgerPath()))
		}
		n.open()
		n.run()
		r.volumes = n.Volumes
	}
	r.restart(false)
	return r
}

func TestFilePoolKeepsTheContract(t *testing.T) {
	keepsContract(t, true, func(t *testing.T) *rig { return rigOf(t, filePool("p", testbed.DriveDir(t), "64Mi")) })
}

func TestWholePoolKeepsTheContract(t *testing.T) {
	keepsContract(t, true, func(t *testing.T) *rig {
		return rigOf(t, wholePool("p", v1alpha1.AfterUseWipe, testbed.NewDrive(t, diskBytes), testbed.NewDrive(t, diskBytes), testbed.NewDrive(t, diskBytes)))
	})
}

// awaitRead waits until a new disk has been read in full, and leaves the pool empty.
func (r *rig) awaitRead() {
	before := r.free()
	testbed.Eventually(r.t, func() error {
		_, err := r.volumes.Create(r.t.Context(), rawDemand("first", 4))
		return err
	})
	check(r.t, r.volumes.Delete(r.t.Context(), "first"))
	r.awaitFree(before)
}

// Only in the guest do logical volumes have devices.
func TestLVMPoolKeepsTheContract(t *testing.T) {
	keepsContract(t, wire.InGuest(), func(t *testing.T) *rig {
		drive := testbed.NewDrive(t, 4*diskBytes+lvm2.HeaderBytes)
		t.Cleanup(func() { testbed.Deactivate(t, drive) })
		r := rigOf(t, lvmPool("", drive))
		if testbed.HasDrives() {
			r.awaitRead()
		}
		return r
	})
}
