package storage

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/ledger"
)

// Offer is a disk that a door lists.
type Offer struct {
	// ID.Short() is its name towards the kubelet. Run looks for that name in the
	// kubelet's checkpoint.
	ID   model.DiskID
	Pool string
	// Link is the path to give a container. It leads to the disk from BindDisks
	// until the disk is released, and never to another.
	Link      string
	SizeBytes int64
	// NUMANode is inventory.NoNUMANode if the disk is near none, or is away.
	NUMANode int
	// Owner is zero unless this door has the disk.
	Owner model.Owner
	// Wiping and Reading each say that a pod which gets it must wait.
	Wiping, Reading bool
}

// Offers lists, by ID, the disks that a door can give, and all that it has given
// or reserved, even if they are away or their Pool is gone. Each is to be listed
// as healthy. A disk that another door has is not among them.
func (v *View) Offers(door v1alpha1.Door) []Offer {
	var offers []Offer
	add := func(record ledger.Disk) {
		offer := Offer{
			ID: record.ID, Pool: record.Pool, Link: v.config.link(record.ID), SizeBytes: record.SizeBytes,
			NUMANode: model.NoNUMANode, Owner: record.Owner, Wiping: record.Content == ledger.Wiping,
		}
		if d, err := v.snapshot.Find(record.ID); err == nil {
			offer.NUMANode, offer.Reading = d.NUMANode, v.toRead(d)
		}
		offers = append(offers, offer)
	}
	for _, record := range v.state.Disks {
		if record.Owner.Door == door {
			add(record)
		}
	}
	for _, d := range v.snapshot.Disks {
		if p := v.poolOf(d.ID); p != nil && v.opens(door, p.Name) && v.spare(p.Name, d) && !v.state.Disks[d.ID].Unread {
			add(v.record(d.ID))
		}
	}
	slices.SortFunc(offers, func(a, b Offer) int { return cmp.Compare(a.ID, b.ID) })
	return offers
}

func (c Config) link(id model.DiskID) string { return filepath.Join(c.linkDir(), id.Short()) }

// link points a disk's link at it if a pod holds it, once its number is guarded, and otherwise removes the link.
func (c *Core) link(id model.DiskID) error {
	c.linking.Lock()
	defer c.linking.Unlock()
	link, record := c.config.link(id), c.ledger.State().Disks[id]
	if record.Owner.UID == "" {
		return removeLink(link)
	}
	d, err := c.whole.Find(record)
	if err == nil {
		err = c.guardDisk(record, d)
	}
	if err != nil {
		return errors.Join(err, removeLink(link))
	}
	if target, _ := os.Readlink(link); target == d.Path {
		return nil
	}
	draft := link + ".new"
	if err := errors.Join(os.MkdirAll(c.config.linkDir(), 0o750), removeLink(draft)); err != nil {
		return err
	}
	if err := os.Symlink(d.Path, draft); err != nil {
		return err
	}
	return os.Rename(draft, link)
}

func removeLink(path string) error {
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// relink follows disks that have new kernel names, and removes the links that
// no longer lead to a held disk.
func (c *Core) relink() {
	for id, record := range c.ledger.State().Disks {
		if record.Owner.UID != "" {
			if err := c.link(id); err != nil {
				c.config.Log.Warn("a pod's disk cannot be reached", "disk", id, "pod", record.Owner.UID, "error", err)
			}
		}
	}
	c.linking.Lock()
	defer c.linking.Unlock()
	held := map[string]bool{}
	for id, record := range c.ledger.State().Disks {
		held[id.Short()] = record.Owner.UID != ""
	}
	entries, _ := os.ReadDir(c.config.linkDir())
	for _, entry := range entries {
		if entry.Type() == fs.ModeSymlink && !held[entry.Name()] {
			_ = os.Remove(filepath.Join(c.config.linkDir(), entry.Name())) // The next scan tries again.
		}
	}
}
