package lvm2

import (
	"context"
	"strconv"

	"berth.io/berth/internal/base/units"
)

// Range is a run of extents on a disk. With no Count, it is any that are free there.
type Range struct {
	Path         string
	First, Count int64
}

// Space is a size, and where it is to come from.
type Space struct {
	Bytes int64
	// Stripes is the number of disks to stripe over. Below 2 there is no striping.
	Stripes int
	From    []Range
}

func (c *invocation) space(s Space) *invocation {
	return c.bytes("--size", s.Bytes).with("--stripes", strconv.Itoa(max(1, s.Stripes)))
}

// Create makes and activates a thick volume. It writes nothing to its extents.
func (t Tool) Create(ctx context.Context, group, name string, space Space, tags []string) error {
	return t.change(ctx, newVolume(name, tags).with("--zero", "n", "--wipesignatures", "n", "--setautoactivation", "n").
		space(space).name(group).ranges(space.From))
}

// CreateThin makes and activates a volume in a thin pool.
func (t Tool) CreateThin(ctx context.Context, group, name, pool string, bytes int64, tags []string) error {
	return t.change(ctx, newVolume(name, tags).bytes("--virtualsize", bytes).with("--thinpool").name(pool).name(group))
}

// Snapshot makes a thin volume that shares the blocks of another, as they are at
// one moment. The kernel freezes a mounted filesystem for that moment.
func (t Tool) Snapshot(ctx context.Context, group, name, origin string, tags []string) error {
	return t.change(ctx, newVolume(name, tags).with("--snapshot", "--setactivationskip", "n").volume(group, origin))
}

// CreateThinPool makes a thin pool that zeroes each block before its first use.
func (t Tool) CreateThinPool(ctx context.Context, group, name string, space Space, metadataBytes, chunkBytes int64, tags []string) error {
	return t.change(ctx, newVolume(name, tags).with("--type", "thin-pool", "--zero", "y", "--discards", "passdown", "--poolmetadataspare", "n", "--yes").
		bytes("--poolmetadatasize", metadataBytes).bytes("--chunksize", chunkBytes).space(space).name(group).ranges(space.From))
}

func newVolume(name string, tags []string) *invocation {
	return newCommand("lvcreate", "--name").name(name).tags("--addtag", tags)
}

// Extend grows a volume or a thin pool to space.Bytes. A thin volume's space comes From nowhere.
func (t Tool) Extend(ctx context.Context, group, name string, space Space) error {
	c := newCommand("lvextend")
	if len(space.From) == 0 {
		c.bytes("--size", space.Bytes)
	} else {
		c.space(space)
	}
	return t.change(ctx, c.volume(group, name).ranges(space.From))
}

// ExtendMetadata grows a thin pool's metadata to space.Bytes.
func (t Tool) ExtendMetadata(ctx context.Context, group, pool string, space Space) error {
	return t.change(ctx, newCommand("lvextend").bytes("--poolmetadatasize", space.Bytes).volume(group, pool).ranges(space.From))
}

// Activate gives a volume its device. It refuses one that lacks any of its disks.
func (t Tool) Activate(ctx context.Context, group, name string) error {
	return t.change(ctx, newCommand("lvchange", "--activate", "y", "--activationmode", "complete", "--poll", "n").volume(group, name))
}

// DeactivateParts takes away the devices of an inactive thin pool's data and metadata.
func (t Tool) DeactivateParts(ctx context.Context, group, pool string) error {
	return t.change(ctx, newCommand("lvchange", "--activate", "n").volume(group, pool+"_tmeta").volume(group, pool+"_tdata"))
}

// Refresh loads and resumes the devices of active volumes, as the metadata has them.
func (t Tool) Refresh(ctx context.Context, group string, names ...string) error {
	c := newCommand("lvchange", "--refresh", "--activationmode", "complete", "--poll", "n")
	for _, name := range names {
		c.volume(group, name)
	}
	return t.change(ctx, c)
}

// Retag adds and removes tags of a volume, in one step.
func (t Tool) Retag(ctx context.Context, group, name string, add, remove []string) error {
	return t.change(ctx, newCommand("lvchange").tags("--addtag", add).tags("--deltag", remove).volume(group, name))
}

// Remove removes a volume, or a thin pool with all that is in it. It refuses one that is open.
func (t Tool) Remove(ctx context.Context, group, name string) error {
	return t.change(ctx, newCommand("lvremove", "--yes").volume(group, name))
}

const (
	// ExtentBytes is the unit of allocation in a group that CreateGroup makes.
	ExtentBytes = 4 * units.Mi
	// HeaderBytes is what the label and metadata take of each disk: enough for
	// about 5,000 volumes.
	HeaderBytes = 8 * units.Mi
)

func newDiskCommand(name string) *invocation {
	return newCommand(name).bytes("--metadatasize", HeaderBytes-units.Mi)
}

// CreateGroup makes a group on a blank disk. The host does not activate it at boot.
func (t Tool) CreateGroup(ctx context.Context, group, path string, tags []string) error {
	return t.change(ctx, newDiskCommand("vgcreate").bytes("--physicalextentsize", ExtentBytes).
		with("--setautoactivation", "n").tags("--addtag", tags).name(group).paths(path))
}

// AddDisk extends a group with a blank disk.
func (t Tool) AddDisk(ctx context.Context, group, path string) error {
	return t.change(ctx, newDiskCommand("vgextend").name(group).paths(path))
}

// RestoreDisk takes back a disk that was away while its group changed.
func (t Tool) RestoreDisk(ctx context.Context, group, path string) error {
	return t.change(ctx, newCommand("vgextend", "--restoremissing").name(group).paths(path))
}

// RemoveDisk takes a disk out of its group, once what was moved to the others is
// durable. It refuses one that holds any extent.
func (t Tool) RemoveDisk(ctx context.Context, group, path string) error {
	if err := t.flushOthers(path); err != nil {
		return err
	}
	return t.change(ctx, newCommand("vgreduce").name(group).paths(path))
}

// RemoveMissing takes the missing disks that hold no extent out of a group.
func (t Tool) RemoveMissing(ctx context.Context, group string) error {
	return t.change(ctx, newCommand("vgreduce", "--removemissing").name(group))
}

// RemoveGroup removes a group. It refuses one that has any volume.
func (t Tool) RemoveGroup(ctx context.Context, group string) error {
	return t.change(ctx, newCommand("vgremove").name(group))
}

// Move moves a volume's extents from one disk to others while it is in use, and
// returns when they are there. It has no deadline. A move that is interrupted
// stays in the group's metadata until ResumeMove.
func (t Tool) Move(ctx context.Context, volume, from string, to []string) error {
	return t.commit(ctx, newCommand("pvmove", "--interval", "1", "--name").name(volume).paths(from).paths(to...))
}

// WakeMove starts the device of a volume's interrupted move, and returns. A process
// of lvm's own then tends the move until it ends, beside ResumeMove or without it.
func (t Tool) WakeMove(ctx context.Context, volume, from string) error {
	return t.change(ctx, newCommand("pvmove", "--background", "--interval", "5", "--name").name(volume).paths(from))
}

// ResumeMove finishes the moves that were begun on the Tool's devices.
func (t Tool) ResumeMove(ctx context.Context) error {
	return t.commit(ctx, newCommand("pvmove", "--interval", "1"))
}
