package lvm2

import (
	"context"

	"berth.io/berth/internal/base/units"
)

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
