package volumes

import (
	"context"
	"errors"
	"fmt"
	"os"

	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/host/cgroup/iolimit"
	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/host/luks"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/mountoption"
	"berth.io/berth/internal/storage/fsck"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
)

// KeyField is the entry of a Secret that holds a volume's passphrase.
const KeyField = "passphrase"

// Staging says how a volume is to be staged.
type Staging struct {
	// Path and Options are for mounting, and mean nothing to a raw volume.
	Path    string
	Options []string
	// Key opens an encrypted volume. The first one that it is staged with becomes its own.
	Key luks.Key
}

// Stage gives the volume a block device, does what is due inside it, and mounts
// it unless it is raw. It fails with model.ErrInvalid or model.ErrMissing, among other errors.
func (l *LockedVolume) Stage(ctx context.Context, s Staging) error {
	err := mountoption.Check(s.Options)
	if l.Encrypted && s.Key == "" {
		err = fmt.Errorf("it is encrypted, and its node-stage Secret has no %q", KeyField)
	}
	if err != nil {
		return fmt.Errorf("%w request to stage volume %q: %w", model.ErrInvalid, l.Name, err)
	}
	if err := l.CheckOpen(); err != nil {
		return err
	}
	// Neither mkfs nor resize2fs is stopped for an impatient caller.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), buildTimeout)
	defer cancel()
	_, absent := l.Device()
	if err = l.stage(ctx, s); err != nil && errors.Is(absent, model.ErrDetached) {
		err = errors.Join(err, l.Detach(ctx))
	}
	if errors.Is(err, luks.ErrWrongKey) {
		return fmt.Errorf("%w key for volume %q: %w", model.ErrInvalid, l.Name, err)
	}
	return err
}

func (l *LockedVolume) stage(ctx context.Context, s Staging) error {
	path, release, err := l.attach(ctx)
	if err != nil {
		return err
	}
	defer release()
	device := blockdev.Node{Path: path}
	device.Number, _ = blockdev.NumberAt(device.Path)
	if l.Encrypted {
		if device, err = l.decrypt(ctx, device, s.Key); err != nil {
			return err
		}
	}
	if l.FSType != "" {
		if err := l.mount(ctx, device, s); err != nil {
			return err
		}
	} else if !pool.InUse(device) {
		// At boot, udev reads a whole disk before berth can keep it off.
		l.postpone("the host has a volume's LVM or RAID active", l.removeHolders(ctx))
	}
	if err := iolimit.Host.Set(device.Number, l.Limits); err != nil {
		l.manager.Log.Warn("a volume's I/O limits are not enforced", "volume", l.Name, "error", err)
	}
	return nil
}

// decrypt formats only if the ledger and the device agree that nobody has used it.
func (l *LockedVolume) decrypt(ctx context.Context, device blockdev.Node, key luks.Key) (blockdev.Node, error) {
	if l.record.Due.Format && luks.Virgin(device.Path) {
		if err := l.encrypt(ctx, device, key); err != nil {
			return device, err
		}
	}
	plain, err := luks.Open(ctx, device, key, pool.Reclaims(l.record))
	if err != nil || !l.record.Due.Format {
		return plain, err
	}
	return plain, l.done(ctx, func(due *ledger.Due) { due.Format = false })
}

func (l *LockedVolume) encrypt(ctx context.Context, device blockdev.Node, key luks.Key) error {
	if err := luks.Close(ctx, device); err != nil {
		return err
	}
	if err := luks.Format(ctx, device, key); err != nil {
		return err
	}
	failpoint.StageEncrypted.Reach()
	if l.FSType != "" {
		plain, err := luks.Open(ctx, device, key, pool.Reclaims(l.record))
		if err != nil {
			return err
		}
		if err := filesystem.Format(ctx, l.FSType, plain.Path); err != nil {
			return err
		}
	}
	failpoint.StageFormatted.Reach()
	defer failpoint.StageSealed.Reach()
	return luks.Seal(ctx, device)
}

// mount keeps nobody from their data because a step that can wait has failed.
func (l *LockedVolume) mount(ctx context.Context, device blockdev.Node, s Staging) error {
	if err := os.MkdirAll(s.Path, 0o750); err != nil {
		return err
	}
	err := l.prepare(ctx, device)
	if err == nil {
		err = fsck.Mount(device, s.Path, l.FSType, s.Options)
	}
	damaged := errors.Is(err, filesystem.ErrDamaged)
	if damaged != l.record.Due.Repair && (damaged || err == nil) {
		l.postpone("the state of a filesystem is not recorded", l.done(ctx, func(due *ledger.Due) { due.Repair = damaged }))
	}
	if damaged {
		return fmt.Errorf("%w; %s", err, fsck.Steps(l.backend(), l.record))
	}
	if err != nil {
		return err
	}
	failpoint.StageMounted.Reach()
	l.FinishStaging(ctx)
	return nil
}

// FinishStaging does what is due in a filesystem that Stage has mounted, which a crash may have cut short. It logs what fails.
func (l *LockedVolume) FinishStaging(ctx context.Context) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), buildTimeout)
	defer cancel()
	l.postpone("only root can write in a new volume", l.permit(ctx))
	l.postpone("a filesystem is smaller than its volume", l.Fill(ctx))
}

// permit lets a pod of any user write in a new volume, as it may in an emptyDir.
func (l *LockedVolume) permit(ctx context.Context) error {
	if !l.record.Due.Permit {
		return nil
	}
	root, err := openRoot(l.backend(), l.record)
	if err != nil {
		return err
	}
	defer root.Close()
	if err := root.PermitAll(); err != nil {
		return err
	}
	return l.done(ctx, func(due *ledger.Due) { due.Permit = false })
}

// prepare does what needs the filesystem unmounted. Only damage makes it fail.
func (l *LockedVolume) prepare(ctx context.Context, device blockdev.Node) error {
	if err := fsck.CheckBeforeMount(l.manager.life, l.manager.Log, "volume "+l.Name, l.FSType, device); err != nil || filesystem.Live(device) {
		return err
	}
	if l.record.Due.Identity {
		l.postpone("a copy keeps its source's UUID for now", l.renewIdentity(ctx, device))
	}
	if !l.record.Due.Fill || filesystem.GrowsOnline(l.FSType) {
		return nil
	}
	if err := filesystem.GrowOffline(ctx, device.Path); err != nil {
		l.postpone("a filesystem cannot be grown before it is mounted", err)
		// One that stopped halfway is marked as having errors.
		return fsck.CheckBeforeMount(l.manager.life, l.manager.Log, "volume "+l.Name, l.FSType, device)
	}
	l.postpone("a filesystem's growth is not recorded", l.filled(ctx))
	return nil
}

func (l *LockedVolume) renewIdentity(ctx context.Context, device blockdev.Node) error {
	if err := filesystem.RenewIdentity(l.FSType, device.Path); err != nil {
		return err
	}
	failpoint.StageRenewed.Reach()
	return l.done(ctx, func(due *ledger.Due) { due.Identity = false })
}

// postpone logs the failure, if any, of a step that the next staging tries again.
func (l *LockedVolume) postpone(consequence string, err error) {
	if err != nil {
		l.manager.Log.Warn(consequence, "volume", l.Name, "error", err)
	}
}

// Fill grows what is inside a staged volume to the volume's size. It fails with
// model.ErrDetached or filesystem.ErrOfflineOnly, among other errors.
func (l *LockedVolume) Fill(ctx context.Context) error {
	if !l.record.Due.Fill {
		return nil
	}
	if _, err := l.Device(); err != nil {
		return err
	}
	if device, err := l.backend().Device(l.record); err == nil && l.Encrypted {
		if err := luks.Resize(ctx, device); err != nil {
			return err
		}
	}
	if l.FSType != "" {
		root, err := openRoot(l.backend(), l.record)
		if err != nil {
			return err
		}
		defer root.Close()
		if err := root.Grow(ctx, l.FSType); err != nil {
			return err
		}
	}
	return l.filled(ctx)
}

func (l *LockedVolume) filled(ctx context.Context) error {
	failpoint.StageFilled.Reach()
	return l.done(ctx, func(due *ledger.Due) { due.Fill = false })
}

// done records that something is no longer due.
func (l *LockedVolume) done(ctx context.Context, edit func(*ledger.Due)) error {
	edit(&l.record.Due)
	return l.manager.edit(ctx, l.Name, func(v *ledger.Volume) { v.Due = l.record.Due })
}
