package file

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/disks"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
)

type reader struct {
	pool.Base
	dirs *Directories
	// holes is Pool's, which spares each look at the capacity a stat of every image.
	holes *map[string]int64
}

// Look implements pool.Backend.
func (p *Pool) Look(view *disks.View) pool.Reader { return p.look(view) }

func (p *Pool) look(view *disks.View) reader {
	return reader{pool.Base{View: view, Locator: p.Directories.images(func() ledger.State { return view.State })}, p.Directories, p.holes.Load()}
}

func (v reader) Discover(context.Context) { v.dirs.discover(v.State, v.Pools) }

func (v reader) lacks(record ledger.Volume) int64 {
	if v.holes == nil || v.Preview {
		return unallocated(record)
	}
	return (*v.holes)[record.Name]
}

// Capacity has nothing to give in a directory that is not fit for new volumes.
func (v reader) Capacity(p v1alpha1.Pool) placement.Pool {
	if err := v.dirs.checkDirectory(filepath.Clean(p.Spec.File.Directory), v.State.Volumes); err != nil {
		return placement.Pool{Name: p.Name, Kind: placement.File, Problem: err.Error()}
	}
	capacity := v.dirs.measure(p, v.State.Volumes, v.dirs.reserve(*p.Spec.File), v.lacks)
	if err := v.dirs.checkGuarantee(*p.Spec.File); err != nil {
		capacity.Problem = cmp.Or(capacity.Problem, err.Error())
	}
	beneath := v.Inventory.Under(v.Snapshot, p.Spec.File.Directory)
	for _, id := range beneath {
		capacity.Beneath = strings.TrimSpace(capacity.Beneath + " " + string(id))
	}
	capacity.Problem = cmp.Or(capacity.Problem, v.WhyClosed(p.Spec.File.Directory))
	if slices.ContainsFunc(v.Snapshot.Disks, func(d inventory.Disk) bool { return d.Failing != "" }) {
		capacity.Problem = cmp.Or(capacity.Problem, v.FailingAmong(beneath))
	}
	return capacity
}

// exact returns the capacity of a Pool, if there is one, by a look at every image.
func (v reader) exact(name string) (node placement.Node) {
	if p := v.Pool(name); p != nil && p.Spec.File != nil {
		v.holes = nil
		node.Pools = []placement.Pool{v.Capacity(*p)}
	}
	return node
}

func (v reader) Place(record *ledger.Volume, planned placement.Volume) ([]model.DiskID, error) {
	p := *v.Pool(planned.Pool)
	record.ID, record.Directory = rand.Text(), filepath.Clean(p.Spec.File.Directory)
	if record.SectorBytes = chooseSector(*record, planned.SectorBytes); planned.Snapshot {
		record.HeldBytes = planned.FileBytes()
	}
	if err := pool.CheckSectors(planned, sectorOf(*record)); err != nil {
		return nil, err
	}
	if err := vacant(*record); err != nil {
		return nil, fmt.Errorf("volume %q %w: %w", record.Name, model.ErrConflict, err)
	}
	// An image may have holes that are newer than the last count. That is harmless only if the volume would fit were they all empty.
	worst := v.dirs.measure(p, v.State.Volumes, v.dirs.reserve(*p.Spec.File), ledger.Volume.PromisedBytes)
	if v.holes == nil || worst.FilesystemBytes >= planned.FileBytes()+placement.FileOverhead {
		return nil, nil
	}
	_, err := placement.Fit(v.exact(p.Name), placement.Request{Claims: []placement.Demand{planned.Demand}})
	return nil, err
}

func (v reader) Grow(record ledger.Volume, d placement.Demand) (ledger.Volume, error) {
	_, err := placement.Grow(v.exact(record.Pool), d, record.PromisedBytes())
	record.GrowBytes = d.Size()
	return record, err
}

func (reader) SectorBytes(record ledger.Volume) uint32 { return sectorOf(record) }

func (v reader) Beneath(record ledger.Volume) []model.DiskID {
	return v.Inventory.Under(v.Snapshot, record.Directory)
}

func (v reader) Watched() (ids []model.DiskID) {
	for directory := range directoriesOf(v.Pools, v.State) {
		ids = append(ids, v.Inventory.Under(v.Snapshot, directory)...)
	}
	return ids
}

func (reader) Binding(record ledger.Volume) (model.Binding, bool) {
	l, err := readLabel(record.Directory, record.Handle())
	return model.Binding{Namespace: l.ClaimNamespace, Name: l.ClaimName, Class: l.Class}, err == nil
}

func (v reader) Unerasable(record ledger.Volume) string {
	if _, err := v.Locate(record); errors.Is(err, ErrForeign) {
		return "its file may be another root's, and is left as it is"
	}
	return ""
}

// reserve returns what a file pool leaves free on a filesystem of some size.
func (d *Directories) reserve(p v1alpha1.FilePool) func(totalBytes int64) int64 {
	return func(totalBytes int64) int64 {
		e := cmp.Or(d.Eviction, d.stored.Load().Eviction, &model.Eviction{})
		share := int64(float64(totalBytes) * e.Percent / 100)
		switch {
		case p.Reserve != nil:
			return min(totalBytes, placement.Quantity(*p.Reserve))
		case !slices.ContainsFunc(e.Paths, func(path string) bool { return sameFilesystem(path, p.Directory) }):
			return 0
		case e.Bytes == 0 || e.Percent == 0:
			return max(e.Bytes, share)
		}
		return min(e.Bytes, share)
	}
}

// unguaranteed says why a directory's filesystem cannot set space aside, if it cannot.
func (d *Directories) unguaranteed(directory string) string {
	if name := copiesOnWrite(directory); name != "" {
		return fmt.Sprintf("%s is on %s, which copies on write", directory, name)
	}
	if shareable(directory) {
		return directory + " is on a network or FUSE filesystem, whose server may copy on write"
	}
	if record, _ := d.directoryRecord(directory); record.NoFallocate {
		return directory + " is on a filesystem that has no fallocate"
	}
	return ""
}

// checkGuarantee fails if a Pool promises space that its filesystem cannot keep.
func (d *Directories) checkGuarantee(p v1alpha1.FilePool) error {
	if why := d.unguaranteed(filepath.Clean(p.Directory)); why != "" && !p.AllowUnguaranteedSpace {
		return fmt.Errorf("%s, so a volume's space cannot be guaranteed: use ext4 or XFS, or set spec.file.allowUnguaranteedSpace", why)
	}
	return nil
}
