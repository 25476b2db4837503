// Package fsck checks a filesystem before it is mounted, and says what is wrong with one. It
// repairs only what cannot lose files, and leaves the rest to a person.
package fsck

import (
	"context"
	"errors"
	"fmt"
	"log/slog"

	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/disks"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
)

const repairRunbook = `"A damaged filesystem" in docs/guides/runbooks.md has the steps`

// ErrMarked means that a filesystem at rest records errors.
var ErrMarked = errors.New("its filesystem has errors; berth repairs it before it is next mounted, and berth check --repair does so now")

// CheckBeforeMount repairs what it safely can, and fails if the filesystem must not be mounted.
func CheckBeforeMount(life context.Context, log *slog.Logger, subject, fsType string, device blockdev.Node) error {
	if filesystem.Live(device) {
		if fault := filesystem.Fault(device); fault != nil && !pool.InUse(device) {
			return fmt.Errorf("%w, and cannot be checked while it is %w: %w", fault, model.ErrInUse, errHeld(device))
		}
		return nil
	}
	// A full check takes as long as the filesystem needs, whatever becomes of the caller.
	switch report, err := filesystem.Repair(life, fsType, device.Path); {
	case errors.Is(err, filesystem.ErrDamaged):
		return err
	case err != nil:
		log.Warn("a filesystem that records no errors is mounted unchecked", "subject", subject, "error", err)
	case report != "":
		log.Warn("repaired a filesystem", "subject", subject, "report", report)
	}
	return nil
}

// Mount backs out if ext4 finds errors as it replays its journal or frees its
// orphans. It also revives a filesystem that was unmounted while frozen, which the kernel has kept so.
func Mount(device blockdev.Node, target, fsType string, options []string) error {
	live := filesystem.Live(device)
	inUse := live && pool.InUse(device)
	if err := filesystem.Mount(device.Path, target, fsType, options); err != nil || inUse {
		return err
	}
	if !live {
		if fault := filesystem.Fault(device); fault != nil && fsType == placement.Ext4 {
			return errors.Join(fmt.Errorf("%w, and is checked at the next try", fault), filesystem.Unmount(target))
		}
		return nil
	}
	root, err := filesystem.OpenRoot(device)
	if err != nil {
		return err
	}
	return errors.Join(root.Thaw(), root.Close())
}

// Steps tells a person how to repair a volume's filesystem.
func Steps(b pool.Locator, v ledger.Volume) string {
	path, prefix := b.RepairTarget(v)
	command := filesystem.RepairCommand(v.FSType) + " " + path
	if v.Encrypted {
		command = fmt.Sprintf(`sh -c 'cryptsetup open "$0" repair && %s /dev/mapper/repair; cryptsetup close repair' %s`, filesystem.RepairCommand(v.FSType), path)
	}
	return Advice(prefix + command)
}

// Advice tells a person to run a command that repairs.
func Advice(command string) string {
	return fmt.Sprintf("a repair may lose files, so copy it first, and then run on its node: %s (%s)", command, repairRunbook)
}

// VolumeErrors says what is wrong with a volume's filesystem, mounted or at rest, and what to do.
func VolumeErrors(b pool.Locator, record ledger.Volume) error {
	if record.FSType == "" {
		return nil
	}
	if record.Due.Repair {
		return fmt.Errorf("%w, and could not be mounted at the last try; %s", filesystem.ErrDamaged, Steps(b, record))
	}
	if device, err := pool.DeviceOf(b, record); err == nil && filesystem.Live(device) {
		return mountedErrors(device, record.FSType)
	}
	if path, err := b.Locate(record); err != nil || record.Encrypted || !filesystem.ErrorsAtRest(record.FSType, path) {
		return nil
	}
	if record.SnapshotAt != 0 {
		return errors.New("its filesystem has errors; berth repairs a claim that is restored from it")
	}
	return ErrMarked
}

// ClaimErrors is VolumeErrors for a disk that a ResourceClaim has as a filesystem.
func ClaimErrors(v *disks.View, record ledger.Disk) error {
	fsType := record.Tenancy.FSType
	if fsType == "" || record.Tenancy.Unformatted || !record.Owner.Named() {
		return nil
	}
	switch d, err := disks.Identify(v.Snapshot, record); {
	case err != nil:
	case record.Tenancy.Repair:
		return fmt.Errorf("%w, and could not be mounted at the last try; %s", filesystem.ErrDamaged, Advice(filesystem.RepairCommand(fsType)+" "+d.Path))
	case filesystem.Live(d.Node):
		return mountedErrors(d.Node, fsType)
	case filesystem.ErrorsAtRest(fsType, d.Path):
		return errors.New("its filesystem has errors; berth repairs it before it is next mounted")
	}
	return nil
}

func mountedErrors(device blockdev.Node, fsType string) error {
	fault, next := filesystem.Fault(device), "mounted afresh"
	if fault == nil {
		return nil
	}
	if fsType == placement.Ext4 {
		next = "checked and repaired"
	}
	return fmt.Errorf("%w; stop all its pods, and it is %s when the next one starts (%s)", fault, next, repairRunbook)
}

// StillHeld reports a filesystem that a teardown has unmounted, and that is live all the same.
func StillHeld(b pool.Locator, record ledger.Volume) error {
	if record.FSType == "" {
		return nil
	}
	if device, err := pool.DeviceOf(b, record); err == nil && !pool.InUse(device) && filesystem.Live(device) && !pool.InUse(device) {
		return fmt.Errorf("it is unmounted, and still %w: %w", model.ErrInUse, errHeld(device))
	}
	return nil
}

func errHeld(device blockdev.Node) error {
	return fmt.Errorf("a process has a file of %s open or has it mounted in its own namespace, or it was unmounted while frozen", device.Path)
}
