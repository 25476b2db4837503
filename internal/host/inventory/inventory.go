// Package inventory knows which disks a machine has, and whether each is safe
// to take. It never knows who owns one, and scanning and probing never write.
//
// The steps are separate, so that a caller touches only the disks it means to:
//
//   - [Inventory.Scan] reads sysfs into a [Snapshot]. It starts no process, and
//     opens only a loop device whose backing file it cannot see. [Inventory.Watch] repeats it as disks come and go.
//   - [Snapshot.Select] applies a Pool's selector; [Snapshot.Find] and
//     [Snapshot.Lookup] find one disk.
//   - [Inventory.Glimpse] says what can be told of a disk without opening it.
//   - [Inventory.Probe] reads a disk and gives a [Verdict]. Probe again at the
//     moment of taking. Never probe a disk that has an owner, nor one that has
//     such a disk [Disk.Beneath] it: a probe claims the disk for a moment.
//   - [Inventory.ReadOn] reads all of a disk, which comes before its first raw use.
//   - [Inventory.Observe] reads what tells a disk from another with its ID.
//   - [Inventory.Users], [Inventory.RemoveHolders] and [Inventory.Open] lead up
//     to erasing a disk.
package inventory

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/host/diskhealth/smart"
	"berth.io/berth/internal/model"
)

// Options configure an Inventory. The zero value is this machine.
type Options struct {
	// Sys, Dev and Proc default to /sys, /dev and /proc.
	Sys, Dev, Proc string
	// ProbeTimeout is when a probe counts as hung. The default is 30 seconds.
	ProbeTimeout time.Duration
	// RescanPeriod is how often Watch looks unprompted. The default is a minute.
	RescanPeriod time.Duration
	// Inspect replaces the part of a probe that opens the device, for sysfs
	// trees that have no devices behind them.
	Inspect func(context.Context, Disk) Verdict
	// SMART replaces smartctl, for such trees.
	SMART func(context.Context, smart.Drive) (smart.Report, error)
	// Log defaults to slog's default.
	Log *slog.Logger
}

// Inventory reads one machine's disks. It is safe for concurrent use. Share
// one, since probes from two would find each other's claims.
type Inventory struct {
	options Options
	host    blockdev.Host
	failing atomic.Pointer[map[model.DiskID]string]

	// simulated says that the disks have no devices, and so count as zeros.
	simulated bool
	// turns has a channel for each disk, which inTurn fills.
	turns sync.Map

	mu       sync.Mutex
	probes   map[model.DiskID]*runningProbe
	readings map[model.DiskID]Reading
}

// New returns an Inventory, which holds nothing that needs closing.
func New(o Options) *Inventory {
	o.ProbeTimeout = cmp.Or(o.ProbeTimeout, 30*time.Second)
	o.RescanPeriod = cmp.Or(o.RescanPeriod, time.Minute)
	o.Log = cmp.Or(o.Log, slog.Default())
	inv := &Inventory{
		options: o,
		host:    blockdev.Host{Sys: cmp.Or(o.Sys, "/sys"), Dev: cmp.Or(o.Dev, "/dev"), Proc: cmp.Or(o.Proc, "/proc")},
		probes:  map[model.DiskID]*runningProbe{},

		simulated: o.Inspect != nil,
		readings:  map[model.DiskID]Reading{},
	}
	if o.Inspect == nil {
		inv.options.Inspect = inv.inspect
	}
	return inv
}

// Host says where this Inventory finds the kernel's filesystems.
func (inv *Inventory) Host() blockdev.Host { return inv.host }

// Open claims the disk, by all its paths, for writing. Once it is open, its
// device number, sequence number and identity are checked against d. It fails
// with blockdev.ErrBusy or blockdev.ErrChanged, and refuses an Ambiguous disk.
func (inv *Inventory) Open(d Disk) (*blockdev.Device, error) {
	return inv.open(d, blockdev.ReadWrite)
}

// CheckUnclaimed fails as Open does. It opens the disk only for reading, so that udev does not probe it again.
func (inv *Inventory) CheckUnclaimed(d Disk) error {
	device, err := inv.open(d, blockdev.ReadOnly)
	if err != nil {
		return err
	}
	return device.Close()
}

func (inv *Inventory) open(d Disk, access blockdev.Access) (*blockdev.Device, error) {
	if d.Ambiguous {
		return nil, fmt.Errorf("%s is left alone: %s", d.Path, d.Fault)
	}
	// Before as well as after, so that another disk is not claimed even briefly.
	if err := inv.Verify(d); err != nil {
		return nil, err
	}
	device, err := blockdev.Open(d.Node, access, d.entrances()[1:]...)
	if err != nil {
		return nil, err
	}
	if err := inv.Verify(d); err != nil {
		return nil, errors.Join(err, device.Close())
	}
	return device, nil
}

// Verify checks in sysfs, without opening it, that d's kernel name and number
// still mean that disk. It fails with blockdev.ErrChanged.
func (inv *Inventory) Verify(d Disk) error {
	now, ok := inv.newReader().device(d.Name)
	if !ok || now.ID != d.ID || now.Node != d.Node {
		return fmt.Errorf("%s was %s, and is %w", d.Path, d.ID, blockdev.ErrChanged)
	}
	return nil
}

// Users finds who has the disk open, by any of its paths or partitions.
func (inv *Inventory) Users(ctx context.Context, d Disk) (blockdev.Usage, error) {
	if err := inv.Verify(d); err != nil {
		return blockdev.Usage{}, err
	}
	return inTurn(ctx, inv, d, func(ctx context.Context) (blockdev.Usage, error) { return inv.host.Users(ctx, d.entrances()...) })
}

// RemoveHolders takes down unused LVM, RAID and LUKS devices that rest on this
// disk alone, or names the one in the way. It is for disks that berth owns.
func (inv *Inventory) RemoveHolders(ctx context.Context, d Disk) error {
	if d.Ambiguous {
		return fmt.Errorf("%s is left alone: %s", d.Path, d.Fault)
	}
	if err := inv.Verify(d); err != nil {
		return err
	}
	return inv.host.RemoveHolders(ctx, d.entrances()...)
}
