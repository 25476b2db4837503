package storage

import (
	"context"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
	"berth.io/berth/internal/storage/pool/whole"
)

const repairRunbook = `"A damaged filesystem" in docs/runbooks.md has the steps`

var errMarked = errors.New("its filesystem has errors; berth repairs it before it is next mounted, and berth check --repair does so now")

// checkBeforeMount repairs what it safely can, and fails if the filesystem must not be mounted.
func (c *Core) checkBeforeMount(subject, fsType string, device blockdev.Node) error {
	if filesystem.Live(device) {
		if fault := filesystem.Fault(device); fault != nil && !inUseAt(device) {
			return fmt.Errorf("%w, and cannot be checked while it is %w: %w", fault, model.ErrInUse, errHeld(device))
		}
		return nil
	}
	// A full check takes as long as the filesystem needs, whatever becomes of the caller.
	switch report, err := filesystem.Repair(c.life, fsType, device.Path); {
	case errors.Is(err, filesystem.ErrDamaged):
		return err
	case err != nil:
		c.config.Log.Warn("a filesystem that records no errors is mounted unchecked", "subject", subject, "error", err)
	case report != "":
		c.config.Log.Warn("repaired a filesystem", "subject", subject, "report", report)
	}
	return nil
}

// mountSound backs out if ext4 finds errors as it replays its journal or frees its
// orphans. It also revives a filesystem that was unmounted while frozen, which the kernel has kept so.
func mountSound(device blockdev.Node, target, fsType string, options []string) error {
	live, inUse := filesystem.Live(device), inUseAt(device)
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

// MountClaimed checks and mounts the filesystem of a disk that a claim holds. It is for UseClaimed's use, which has the path.
func (c *Core) MountClaimed(id model.DiskID, path, target string, options []string) error {
	tenancy, device := c.ledger.State().Disks[id].Tenancy, nodeAt(path)
	err := c.checkBeforeMount("disk "+string(id), tenancy.FSType, device)
	if err == nil {
		err = mountSound(device, target, tenancy.FSType, options)
	}
	damaged := errors.Is(err, filesystem.ErrDamaged)
	if damaged != tenancy.Repair && (damaged || err == nil) {
		if err := c.editDisk(id, func(d *ledger.Disk) { d.Tenancy.Repair = damaged }); err != nil {
			c.config.Log.Warn("the state of a filesystem is not recorded", "disk", id, "error", err)
		}
	}
	if damaged {
		return fmt.Errorf("%w; %s", err, repairAdvice(filesystem.RepairCommand(tenancy.FSType)+" "+path))
	}
	return err
}

func nodeAt(path string) blockdev.Node {
	number, _ := blockdev.NumberAt(path)
	return blockdev.Node{Path: path, Number: number}
}

// excludeRepairer keeps a file volume from being staged while a person repairs its
// image under flock. On a device, the repair programs' exclusive open does that.
func (c *Core) excludeRepairer(v ledger.Volume) (release func(), _ error) {
	if v.Kind != placement.File || v.FSType == "" {
		return func() {}, nil
	}
	path, err := c.backends.of(v).Locate(v)
	if err != nil {
		return nil, err
	}
	image, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	if errors.Is(unix.Flock(int(image.Fd()), unix.LOCK_SH|unix.LOCK_NB), unix.EWOULDBLOCK) {
		return nil, errors.Join(fmt.Errorf("volume %q is %w: a repair has locked %s", v.Name, model.ErrInUse, path), image.Close())
	}
	return func() { _ = image.Close() }, nil // It was never written.
}

// repairSteps tells a person how to repair a volume's filesystem.
func repairSteps(b pool.Backend, v ledger.Volume) string {
	path, _ := b.Locate(v) // The caller has found it.
	if path == "" {
		path = "/dev/" + v.LVM.Group + "/" + v.LVM.Name
	}
	command := filesystem.RepairCommand(v.FSType) + " " + path
	if v.Encrypted {
		command = fmt.Sprintf(`sh -c 'cryptsetup open "$0" repair && %s /dev/mapper/repair; cryptsetup close repair' %s`, filesystem.RepairCommand(v.FSType), path)
	}
	if v.Kind == placement.File {
		command = "flock " + path + " " + command
	}
	return repairAdvice(command)
}

func repairAdvice(command string) string {
	return fmt.Sprintf("a repair may lose files, so copy it first, and then run on its node: %s (%s)", command, repairRunbook)
}

// filesystemErrors says what is wrong with a volume's filesystem, mounted or at rest, and what to do.
func (v *View) filesystemErrors(record ledger.Volume) error {
	if record.FSType == "" {
		return nil
	}
	b := v.backend(record)
	if record.Due.Repair {
		return fmt.Errorf("%w, and could not be mounted at the last try; %s", filesystem.ErrDamaged, repairSteps(b, record))
	}
	if device, err := deviceOf(b, record); err == nil && filesystem.Live(device) {
		return mountedErrors(device, record.FSType)
	}
	if path, err := b.Locate(record); err != nil || record.Encrypted || !filesystem.ErrorsAtRest(record.FSType, path) {
		return nil
	}
	if record.SnapshotAt != 0 {
		return errors.New("its filesystem has errors; berth repairs a claim that is restored from it")
	}
	return errMarked
}

// claimedErrors is filesystemErrors for a disk that a ResourceClaim has as a filesystem.
func (v *View) claimedErrors(record ledger.Disk) error {
	fsType := record.Tenancy.FSType
	if fsType == "" || record.Tenancy.Unformatted || !record.Owner.Named() {
		return nil
	}
	switch d, err := whole.Identify(v.snapshot, record); {
	case err != nil:
	case record.Tenancy.Repair:
		return fmt.Errorf("%w, and could not be mounted at the last try; %s", filesystem.ErrDamaged, repairAdvice(filesystem.RepairCommand(fsType)+" "+d.Path))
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

// filesystemHeld reports a filesystem that a teardown has unmounted, and that is live all the same.
func (v *View) filesystemHeld(record ledger.Volume) error {
	if record.FSType == "" {
		return nil
	}
	if device, err := deviceOf(v.backend(record), record); err == nil && !inUseAt(device) && filesystem.Live(device) && !inUseAt(device) {
		return fmt.Errorf("it is unmounted, and still %w: %w", model.ErrInUse, errHeld(device))
	}
	return nil
}

func errHeld(device blockdev.Node) error {
	return fmt.Errorf("a process has a file of %s open or has it mounted in its own namespace, or it was unmounted while frozen", device.Path)
}

// repairFilesystems repairs the volumes that are marked as having errors, as far as staging them would.
func (c *Core) repairFilesystems(ctx context.Context) (repairs []model.Repair) {
	view := c.View()
	for _, record := range view.state.SortedVolumes() {
		if record.Phase != ledger.Ready || !errors.Is(view.filesystemErrors(record), errMarked) {
			continue
		}
		if report, err := c.repairFilesystem(ctx, record.Name); err != nil {
			c.config.Log.Warn("cannot repair a filesystem", "volume", record.Name, "error", err)
		} else {
			repairs = append(repairs, model.Repair{"volume " + record.Name, "repaired its filesystem: " + report})
		}
	}
	return repairs
}

func (c *Core) repairFilesystem(ctx context.Context, name string) (report string, err error) {
	l, err := c.Lease(ctx, name)
	if err != nil {
		return "", err
	}
	defer l.End()
	release, err := c.excludeRepairer(l.record)
	if err != nil {
		return "", err
	}
	defer release()
	device, err := l.backend().Attach(l.record)
	if err != nil {
		return "", err
	}
	if report, err = filesystem.Repair(ctx, l.FSType, device.Name()); errors.Is(err, filesystem.ErrDamaged) {
		err = errors.Join(err, l.done(ctx, func(due *ledger.Due) { due.Repair = true }))
	}
	return report, errors.Join(err, device.Close(), l.Detach(ctx))
}
