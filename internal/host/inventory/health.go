package inventory

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/host/diskhealth/kernellog"
	"berth.io/berth/internal/host/diskhealth/smart"
	"berth.io/berth/internal/model"
)

// ErrNoSMART means that a disk is of a kind that says nothing of its health.
var ErrNoSMART = errors.New("it has no SMART")

// SetFailing names the disks that are failing, each with its reason, in place of
// those named before. Later scans give them, and all that lie on them, a Fault.
func (inv *Inventory) SetFailing(reasons map[model.DiskID]string) { inv.failing.Store(&reasons) }

func (inv *Inventory) markFailing(disks []Disk) []Disk {
	reasons := inv.failing.Load()
	if reasons == nil || len(*reasons) == 0 {
		return disks
	}
	for i := range disks {
		d := &disks[i]
		d.Failing = (*reasons)[d.ID]
		for _, id := range d.Beneath {
			if reason := (*reasons)[id]; reason != "" && d.Failing == "" {
				d.Failing = fmt.Sprintf("it lies on disk %s, and %s", id, reason)
			}
		}
		if d.Failing != "" {
			d.Fault = cmp.Or(d.Fault, "it is failing: "+d.Failing)
		}
	}
	return disks
}

// SMART asks a drive about its health, and leaves one that sleeps asleep. It
// fails with ErrNoSMART or smart.ErrAsleep, among other errors.
func (inv *Inventory) SMART(ctx context.Context, d Disk) (smart.Report, error) {
	node := d.Node
	if r := inv.newReader(); d.Multipath {
		// Any path that works gives the drive's report. With none, it has no SMART.
		if i := slices.IndexFunc(d.OtherPaths, func(n blockdev.Node) bool { path, ok := r.device(n.Name); return ok && path.Fault == "" }); i >= 0 {
			node = d.OtherPaths[i]
		}
	}
	hardware, _ := filepath.EvalSymlinks(filepath.Join(inv.host.Sys, "class/block", node.Name, "device")) // A loop device has none.
	text := func(name string) string { return strings.TrimSpace(files.Text(hardware, name)) }             // Not every bus has each.
	drive := smart.Drive{Path: node.Path, Protocol: smart.SCSI, Spins: d.Type == v1alpha1.DiskHDD}
	switch {
	case d.Kind != Drive || d.Ambiguous || d.Fabric:
		return smart.Report{}, ErrNoSMART
	case strings.HasPrefix(node.Name, "nvme"):
		drive.Protocol = smart.NVMe
	case !strings.HasPrefix(node.Name, "sd"):
		return smart.Report{}, ErrNoSMART
	case strings.Contains(strings.TrimPrefix(hardware, inv.host.Sys), "/usb"):
		drive.Protocol = smart.USB
	case text("vendor") == "ATA":
		drive.Protocol = smart.ATA
	}
	// Merely opening it would resume a device that the kernel has suspended.
	if text("power/runtime_status") == "suspended" {
		return smart.Report{}, smart.ErrAsleep
	}
	ask := inv.options.SMART
	if ask == nil {
		if number, _ := blockdev.NumberAt(node.Path); number != node.Number {
			return smart.Report{}, fmt.Errorf("%s is not the node of disk %s", node.Path, d.ID)
		}
		ask = smart.Read
	}
	report, err := ask(ctx, drive)
	// The answer is worthless if another disk has taken the name meanwhile.
	return report, cmp.Or(inv.Verify(d), err)
}

// KernelLog opens the log in which the kernel records I/O errors.
func (inv *Inventory) KernelLog() (*kernellog.Reader, error) {
	return kernellog.Open(filepath.Join(inv.host.Dev, "kmsg"))
}

// Under returns the disks of a snapshot that hold a directory, through any
// partitions, arrays and logical volumes. It finds none for a filesystem that
// names no one device, such as btrfs or ZFS.
func (inv *Inventory) Under(s *Snapshot, directory string) []model.DiskID {
	var stat unix.Stat_t
	if unix.Stat(directory, &stat) != nil {
		return nil
	}
	ids := inv.under(s, blockdev.Number{Major: unix.Major(stat.Dev), Minor: unix.Minor(stat.Dev)})
	slices.Sort(ids)
	return slices.Compact(ids)
}

func (inv *Inventory) under(s *Snapshot, number blockdev.Number) (ids []model.DiskID) {
	if i, known := s.byNumber[number]; known {
		return append([]model.DiskID{s.Disks[i].ID}, s.Disks[i].Beneath...)
	}
	slaves := filepath.Join(inv.host.Sys, "dev/block", number.String(), "slaves")
	names, _ := files.Names(slaves)
	for _, name := range names {
		if below, err := blockdev.ParseNumber(files.Text(slaves, name, "dev")); err == nil {
			ids = append(ids, inv.under(s, below)...)
		}
	}
	return ids
}

// Counters is a disk's I/O since the kernel created its device.
type Counters struct {
	Reads, Writes           uint64
	ReadBytes, WrittenBytes uint64
	// ReadTime and WriteTime sum the time that each request took.
	ReadTime, WriteTime time.Duration
	// BusyTime is how long any request was in flight.
	BusyTime time.Duration
	// InFlight is a gauge.
	InFlight uint64
}

// Counters reads the I/O counters of the disk's Node from sysfs.
func (inv *Inventory) Counters(d Disk) (Counters, error) {
	path := filepath.Join(inv.host.Sys, "class/block", d.Name, "stat")
	text, err := os.ReadFile(path)
	if err != nil {
		return Counters{}, err
	}
	var c Counters
	var merged, readSectors, writtenSectors uint64
	if _, err := fmt.Sscan(string(text), &c.Reads, &merged, &readSectors, &c.ReadTime, &c.Writes, &merged, &writtenSectors, &c.WriteTime, &c.InFlight, &c.BusyTime); err != nil {
		return Counters{}, fmt.Errorf("%s: %w", path, err)
	}
	c.ReadBytes, c.WrittenBytes = readSectors*sysfsSector, writtenSectors*sysfsSector
	c.ReadTime, c.WriteTime, c.BusyTime = c.ReadTime*time.Millisecond, c.WriteTime*time.Millisecond, c.BusyTime*time.Millisecond
	return c, nil
}
