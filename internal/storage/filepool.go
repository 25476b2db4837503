package storage

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool/file"
)

// Eviction says what a kubelet keeps free by evicting pods: the lesser of Bytes
// and Percent, of those that are set.
type Eviction struct {
	// Paths lie on the filesystems that it watches.
	Paths   []string `json:"paths,omitempty"`
	Bytes   int64    `json:"bytes,omitempty"`
	Percent float64  `json:"percent,omitempty"`
}

// reserve returns what a file pool leaves free on a filesystem of some size.
func (c Config) reserve(p v1alpha1.FilePool) func(totalBytes int64) int64 {
	return func(totalBytes int64) int64 {
		e := cmp.Or(c.Eviction, c.directories.snapshot().Eviction, &Eviction{})
		share := int64(float64(totalBytes) * e.Percent / 100)
		switch {
		case p.Reserve != nil:
			return min(totalBytes, placement.Quantity(*p.Reserve))
		case !slices.ContainsFunc(e.Paths, func(path string) bool { return file.SameFilesystem(path, p.Directory) }):
			return 0
		case e.Bytes == 0 || e.Percent == 0:
			return max(e.Bytes, share)
		}
		return min(e.Bytes, share)
	}
}

func noReserve(int64) int64 { return 0 }

// unguaranteed says why a directory's filesystem cannot set space aside, if it cannot.
func (c Config) unguaranteed(directory string) string {
	if name := file.CopiesOnWrite(directory); name != "" {
		return fmt.Sprintf("%s is on %s, which copies on write", directory, name)
	}
	if file.Shareable(directory) {
		return directory + " is on a network or FUSE filesystem, whose server may copy on write"
	}
	if record, _ := c.directoryRecord(directory); record.NoFallocate {
		return directory + " is on a filesystem that has no fallocate"
	}
	return ""
}

// checkGuarantee fails if a Pool promises space that its filesystem cannot keep.
func (c Config) checkGuarantee(p v1alpha1.FilePool) error {
	if why := c.unguaranteed(filepath.Clean(p.Directory)); why != "" && !p.AllowUnguaranteedSpace {
		return fmt.Errorf("%s, so a volume's space cannot be guaranteed: use ext4 or XFS, or set spec.file.allowUnguaranteedSpace", why)
	}
	return nil
}

// fileCapacity is file.Capacity, but has nothing to give in a directory that is not fit for new volumes.
func (v *View) fileCapacity(p v1alpha1.Pool) placement.Pool {
	if err := v.config.checkDirectory(filepath.Clean(p.Spec.File.Directory), v.state.Volumes); err != nil {
		return placement.Pool{Name: p.Name, Kind: placement.File, Problem: err.Error()}
	}
	capacity := file.Capacity(p, v.state.Volumes, v.config.reserve(*p.Spec.File))
	if err := v.config.checkGuarantee(*p.Spec.File); err != nil {
		capacity.Problem = cmp.Or(capacity.Problem, err.Error())
	}
	beneath := v.config.Inventory.Under(v.snapshot, p.Spec.File.Directory)
	for _, id := range beneath {
		capacity.Beneath = strings.TrimSpace(capacity.Beneath + " " + string(id))
	}
	if slices.ContainsFunc(v.snapshot.Disks, func(d inventory.Disk) bool { return d.Failing != "" }) {
		capacity.Problem = cmp.Or(capacity.Problem, v.failingAmong(beneath))
	}
	return capacity
}

// checkDirectories returns what is wrong with the file pools' directories, but for what their volumes report.
func (v *View) checkDirectories() (found findings) {
	directories := v.directories()
	for _, directory := range slices.Sorted(maps.Keys(directories)) {
		subject := "pool " + directories[directory]
		holds := slices.ContainsFunc(v.state.SortedVolumes(), func(r ledger.Volume) bool { return r.Directory == directory && r.Phase == ledger.Ready })
		if err := v.config.checkDirectory(directory, v.state.Volumes); err != nil {
			if !holds {
				found.add(subject, err)
			}
			continue
		}
		record, _ := v.config.directoryRecord(directory)
		if _, err := file.ReadMarker(directory); errors.Is(err, ledger.ErrCorrupt) || err != nil && record.ID != "" && holds {
			found.add(subject, fmt.Errorf("its marker is unusable: %w", err))
		}
		if p := v.pool(directories[directory]); holds && p != nil && p.Spec.File != nil {
			found.add(subject, v.config.checkGuarantee(*p.Spec.File))
		}
		_, strays, err := file.Discover(directory, v.state.Volumes)
		found.add(subject, append(strays, err)...)
	}
	return found
}

// discover adds to state the volumes that only labels describe, and returns them.
func discover(config Config, state ledger.State, pools []v1alpha1.Pool) (added []ledger.Volume) {
	for _, p := range pools {
		if p.Spec.File == nil {
			continue
		}
		directory := filepath.Clean(p.Spec.File.Directory)
		if config.checkDirectory(directory, state.Volumes) != nil {
			continue
		}
		found, _, _ := file.Discover(directory, state.Volumes) // Check reports the rest.
		for _, v := range found {
			state.Volumes[v.Name] = v
		}
		added = append(added, found...)
	}
	return added
}

// adopt records the volumes that the file pools' labels describe and the ledger lacks.
func (c *Core) adopt(pools []v1alpha1.Pool) error {
	return c.commit(func(state ledger.State) error {
		for _, v := range discover(c.config, state, pools) {
			c.config.Log.Warn("found a volume that the ledger lacked", "volume", v.Name, "directory", v.Directory)
		}
		return nil
	})
}

// tendDirectories takes up the directories that have come back, with their volumes.
func (c *Core) tendDirectories() error {
	c.configuring.Lock()
	defer c.configuring.Unlock()
	c.markDirectories(c.Pools(), true)
	return c.adopt(c.Pools())
}

// syncLabel writes a Ready file volume's label again if it is damaged, and
// records a growth that only the label knows of. It needs the volume's lock.
func (c *Core) syncLabel(v ledger.Volume) error {
	if size := c.backends.file.GrownSize(v); size != 0 {
		c.repaired("volume "+v.Name, "it has grown since the ledger recorded it, and has its new size")
		return c.editVolume(v.Name, func(v *ledger.Volume) { v.SizeBytes, v.GrowBytes, v.Due.Fill = size, 0, true })
	}
	written, err := c.backends.file.Relabel(v)
	if written && err == nil {
		c.repaired("volume "+v.Name, "its label was lost or corrupt, and is written again")
	}
	return err
}

// tendFile finishes what had to wait for a file volume's directory. It needs the
// volume's lock. Check reports what stays unfinished.
func (c *Core) tendFile(ctx context.Context, v ledger.Volume) {
	switch {
	case v.Kind != placement.File:
	case v.Phase == ledger.Deleting:
		_ = c.erase(ctx, v)
	case v.Phase == ledger.Ready:
		_ = errors.Join(c.syncLabel(v), c.disableDiscards(v))
	}
}

// refillAll gives every file volume back the space that it has lost.
func (c *Core) refillAll() {
	for name, v := range c.ledger.State().Volumes {
		if v.Kind != placement.File || v.Phase != ledger.Ready || !file.Sparse(v) {
			continue
		}
		if release, busy := c.volumeLocks.Try(name); busy == nil {
			c.refill(c.ledger.State().Volumes[name])
			release()
		}
	}
}

// unshare takes back the blocks that a file volume shares with a copy. A failure keeps nobody from their data.
func (c *Core) unshare(ctx context.Context, v ledger.Volume) {
	if v.Kind != placement.File {
		return
	}
	if err := c.backends.file.Unshare(ctx, v); err != nil {
		c.config.Log.Warn("a write to a volume may find its pool's filesystem full", "volume", v.Name, "error", err)
	}
}
