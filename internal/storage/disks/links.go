package disks

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/guards"
	"berth.io/berth/internal/storage/ledger"
)

// Links keeps a link to each disk that a pod or a ResourceClaim holds, and a guard on its number.
type Links struct {
	Env
	// mu is held while a link or its guard changes.
	mu sync.Mutex
}

// Update points a disk's link at it if a pod holds it, once its number is guarded, and otherwise removes the link.
func (l *Links) Update(id model.DiskID) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	link, record := l.Root.Link(id), l.Ledger.State().Disks[id]
	if record.Owner.UID == "" {
		return files.Remove(link)
	}
	d, err := l.findGuarded(record)
	if err != nil {
		return errors.Join(err, files.Remove(link))
	}
	if target, _ := os.Readlink(link); target == d.Path {
		return nil
	}
	draft := link + ".new"
	if err := errors.Join(os.MkdirAll(l.Root.LinkDir(), 0o750), files.Remove(draft)); err != nil {
		return err
	}
	if err := os.Symlink(d.Path, draft); err != nil {
		return err
	}
	return os.Rename(draft, link)
}

// UpdateAll follows disks that have new kernel names, and removes the links that
// no longer lead to a held disk.
func (l *Links) UpdateAll() {
	for id, record := range l.Ledger.State().Disks {
		if record.Owner.UID != "" {
			if err := l.Update(id); err != nil {
				l.Log.Warn("a pod's disk cannot be reached", "disk", id, "pod", record.Owner.UID, "error", err)
			}
		}
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	held := map[string]bool{}
	for id, record := range l.Ledger.State().Disks {
		held[id.Short()] = record.Owner.UID != ""
	}
	entries, _ := os.ReadDir(l.Root.LinkDir())
	for _, entry := range entries {
		if entry.Type() == fs.ModeSymlink && !held[entry.Name()] {
			_ = os.Remove(filepath.Join(l.Root.LinkDir(), entry.Name())) // The next scan tries again.
		}
	}
}

// findGuarded finds a held disk, and guards the number that it has now. A node that serves no kubelet gives none out.
func (l *Links) findGuarded(record ledger.Disk) (inventory.Disk, error) {
	d, err := l.Disks.Finder.Find(record)
	if err != nil {
		return d, err
	}
	if info, err := os.Stat(d.Path); err == nil && info.Mode().IsRegular() {
		return d, nil // A runtime makes no device of a file.
	}
	if l.Kubelet.Dir == "" || !l.Kubelet.GivenRaw(record) {
		return d, nil
	}
	return d, l.Guards.Add(guards.DiskHolder(record.Owner), d.Number, func() error { return l.Inventory.Verify(d) })
}

// Unguard is for a disk whose holder has gone, with all its pods.
func (l *Links) Unguard(record ledger.Disk) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	d, err := l.Disks.Finder.Find(record)
	if err != nil {
		d = inventory.Disk{}
	}
	return l.Guards.Remove(guards.DiskHolder(record.Owner), d.Number)
}

// GuardedNumber returns the number under which a ResourceClaim's containers may be given its raw disk.
func (l *Links) GuardedNumber(id model.DiskID) (blockdev.Number, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	d, err := l.findGuarded(l.Ledger.State().Disks[id])
	if err != nil {
		return blockdev.Number{}, err
	}
	return d.Number, nil
}

// Sweep takes a holder that the ledger does not know for one that may still run.
func (l *Links) Sweep(h guards.Holder) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	records := slices.DeleteFunc(l.Ledger.State().SortedDisks(), func(d ledger.Disk) bool { return d.Owner.UID == "" || guards.DiskHolder(d.Owner) != h })
	if len(records) == 0 || slices.ContainsFunc(records, l.Kubelet.GivenRaw) {
		return nil
	}
	return l.Guards.Remove(h, blockdev.Number{})
}
