package storage_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"os/exec"
	"slices"
	"testing"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/report"
	"berth.io/berth/internal/storage/volumes"
	"berth.io/berth/internal/testbed"
)

// rig is a running node with one pool, p, that has space for at least three volumes of 16 MiB.
type rig struct {
	t       *testing.T
	volumes *volumes.Manager
	view    func() *report.View
	// restart stops the node and starts it again, with or without its ledger.
	restart   func(loseLedger bool)
	resizable bool
}

const volumeMiB = 16

func (r *rig) create(name string) model.Volume {
	r.t.Helper()
	v, err := r.volumes.Create(r.t.Context(), rawDemand(name, volumeMiB))
	check(r.t, err)
	return v
}

func (r *rig) free() int64 {
	p, _ := r.view().Capacity().Pool("p")
	return p.FreeBytes()
}

func (r *rig) awaitFree(want int64) {
	r.t.Helper()
	testbed.Eventually(r.t, func() error {
		if r.free() != want {
			return fmt.Errorf("%d of %d bytes are free", r.free(), want)
		}
		return nil
	})
}

// use stages a volume, and calls do with its device open.
func (r *rig) use(name string, do func(device *os.File)) {
	r.t.Helper()
	v := must(r.volumes.Lock(r.t.Context(), name))
	check(r.t, v.Stage(r.t.Context(), volumes.Staging{}))
	device := must(os.OpenFile(must(v.Device()).Path, os.O_RDWR, 0))
	v.Unlock()
	do(device)
	check(r.t, errors.Join(device.Sync(), device.Close()))
	v = must(r.volumes.Lock(r.t.Context(), name))
	defer v.Unlock()
	check(r.t, v.Detach(r.t.Context()))
}

func (r *rig) write(name, text string) {
	r.use(name, func(device *os.File) { must(device.WriteAt([]byte(text), 5*units.Mi)) })
}

// wantHolds expects a volume of that size to hold what write has written, and otherwise zeros.
func (r *rig) wantHolds(name, text string, mebibytes int64) {
	r.t.Helper()
	want := make([]byte, mebibytes*units.Mi)
	copy(want[5*units.Mi:], text)
	r.use(name, func(device *os.File) {
		if got := must(io.ReadAll(device)); !bytes.Equal(got, want) {
			r.t.Errorf("volume %s has %d bytes with %.20q, want %d with %q", name, len(got), bytes.Trim(got, "\x00"), len(want), text)
		}
	})
}

// keepsContract runs what every kind of pool must do. Without devices, no clause reads or writes a volume.
func keepsContract(t *testing.T, devices bool, open func(*testing.T) *rig) {
	clauses := maps.Clone(recordClauses)
	if devices {
		maps.Copy(clauses, dataClauses)
	}
	for _, name := range slices.Sorted(maps.Keys(clauses)) {
		t.Run(name, func(t *testing.T) { clauses[name](t, open(t)) })
	}
}

var recordClauses = map[string]func(*testing.T, *rig){
	"creating twice takes capacity once": func(t *testing.T, r *rig) {
		before := r.free()
		if first, second := r.create("v"), r.create("v"); first != second || r.free() != before-first.SizeBytes {
			t.Errorf("got %+v and then %+v, and %d of %d bytes are left", first, second, r.free(), before)
		}
		_, err := r.volumes.Create(t.Context(), rawDemand("v", 4*volumeMiB))
		wantError(t, err, model.ErrConflict)
	},
	"a request that does not fit takes nothing": func(t *testing.T, r *rig) {
		before := r.free()
		_, err := r.volumes.Reserve(t.Context(), []placement.Demand{rawDemand("small", volumeMiB), rawDemand("large", before/units.Mi)})
		if wantMisfit(t, err); r.free() != before || len(r.view().VolumeNames()) > 0 {
			t.Errorf("%d of %d bytes are left, with the volumes %v", r.free(), before, r.view().VolumeNames())
		}
	},
	"a restart finishes a reservation": func(t *testing.T, r *rig) {
		must(r.volumes.Reserve(t.Context(), []placement.Demand{rawDemand("v", volumeMiB)}))
		left := r.free()
		if r.restart(false); must(r.volumes.Get("v")).State != model.VolumeReady || r.free() != left {
			t.Errorf("got %+v, with %d bytes left and not %d", must(r.volumes.Get("v")), r.free(), left)
		}
	},
	"a lost ledger is rebuilt with each volume's last claim": func(t *testing.T, r *rig) {
		made, to := r.create("v"), model.Binding{Namespace: "other", Name: "heir", Class: "fast"}
		check(t, r.volumes.Rebind(t.Context(), "v", to))
		r.restart(true)
		if all := r.view().Records(); len(all) != 1 || all[0].Binding() != to || all[0].SizeBytes != made.SizeBytes || !all[0].Rebuilt {
			t.Errorf("the volumes are %+v", all)
		}
	},
	"deleting twice is no error": func(t *testing.T, r *rig) {
		r.create("v")
		check(t, errors.Join(r.volumes.Delete(t.Context(), "v"), r.volumes.Delete(t.Context(), "v")))
		_, err := r.volumes.Get("v")
		wantError(t, err, model.ErrNotFound)
	},
	"a growth that does not fit changes nothing": func(t *testing.T, r *rig) {
		made, left := r.create("v"), r.free()
		_, err := r.volumes.Expand(t.Context(), "v", 2*(made.SizeBytes+left), 0)
		if wantError(t, err, model.ErrOutOfRange); must(r.volumes.Get("v")) != made || r.free() != left {
			t.Errorf("got %+v, with %d bytes left and not %d", must(r.volumes.Get("v")), r.free(), left)
		}
	},
}

var dataClauses = map[string]func(*testing.T, *rig){
	"data outlasts a restart and the ledger": func(_ *testing.T, r *rig) {
		r.create("v")
		r.write("v", "precious")
		r.restart(false)
		r.wantHolds("v", "precious", volumeMiB)
		r.restart(true)
		r.wantHolds("v", "precious", volumeMiB)
	},
	"deleted volumes give back their capacity, and none of their data": func(t *testing.T, r *rig) {
		before, names := r.free(), []string{"a", "b", "c"}
		for _, name := range names {
			r.create(name)
			r.write(name, "secret")
		}
		for _, name := range names {
			check(t, r.volumes.Delete(t.Context(), name))
		}
		r.awaitFree(before)
		for _, name := range names {
			r.wantHolds(r.create(name).Name, "", volumeMiB)
		}
	},
	"a volume that is open is not deleted": func(t *testing.T, r *rig) {
		r.create("v")
		r.write("v", "precious")
		r.use("v", func(device *os.File) {
			// A pod is another process, and berth does not count itself among a disk's users.
			pod := exec.Command("cat")
			pod.ExtraFiles = []*os.File{device}
			input := must(pod.StdinPipe())
			check(t, pod.Start())
			wantError(t, r.volumes.Delete(t.Context(), "v"), model.ErrInUse)
			check(t, errors.Join(input.Close(), pod.Wait()))
		})
		r.wantHolds("v", "precious", volumeMiB)
	},
	"a growth adds zeros, or is refused": func(t *testing.T, r *rig) {
		r.create("v")
		r.write("v", "precious")
		if _, err := r.volumes.Expand(t.Context(), "v", 2*volumeMiB*units.Mi, 0); r.resizable {
			check(t, err)
			r.wantHolds("v", "precious", 2*volumeMiB)
		} else {
			wantError(t, err, model.ErrOutOfRange)
			r.wantHolds("v", "precious", volumeMiB)
		}
	},
	"a clone has its source's data, and is independent of it": func(t *testing.T, r *rig) {
		source := r.create("v")
		r.write("v", "earlier")
		must(r.volumes.Create(t.Context(), must(rawDemand("clone", volumeMiB).From(source.Origin()))))
		r.write("v", "later")
		r.restart(true)
		check(t, r.volumes.Delete(t.Context(), "v"))
		r.wantHolds("clone", "earlier", volumeMiB)
	},
	"a snapshot outlives its source, or is refused": func(t *testing.T, r *rig) {
		r.create("v")
		r.write("v", "earlier")
		snapshot, err := r.volumes.Snapshot(t.Context(), model.SnapshotRequest{Name: "s", Source: "v"})
		if !r.resizable {
			wantMisfit(t, err)
			return
		}
		check(t, err)
		r.write("v", "later")
		check(t, r.volumes.Delete(t.Context(), "v"))
		// Another restore may be reading the snapshot.
		record := r.view().State.Volumes.Get("s")
		defer must(os.Open(must(r.view().Of(record).Locate(record)))).Close()
		must(r.volumes.Create(t.Context(), must(rawDemand("restored", 2*volumeMiB).From(snapshot.Origin()))))
		r.wantHolds("restored", "earlier", 2*volumeMiB)
	},
}
