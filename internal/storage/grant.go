package storage

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/host/kubeletdir/checkpoint"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/ledger"
)

// bindRetry is how often BindDisks looks whether an earlier pod has gone.
const bindRetry = 200 * time.Millisecond

// ReserveDisks keeps all of the Pool's disks that are named, or none, for a
// holder that the door cannot name yet, and withdraws them from the other doors.
// It accepts whatever Offers lists, even a disk that an earlier pod still holds,
// and never wipes. It fails with ErrUnavailable.
//
// Run ends a reservation once ReservationGrace has passed, unless the kubelet's
// checkpoint gives the disk to a pod that exists.
func (c *Core) ReserveDisks(ctx context.Context, door v1alpha1.Door, pool string, ids []model.DiskID) error {
	return c.take(ctx, ids, func(view *View) error {
		for _, id := range ids {
			record, err := view.claim(door, pool, id)
			if err != nil {
				return err
			}
			record.ReservedAt = time.Now().UnixNano()
			view.state.PutDisk(record)
		}
		return nil
	})
}

// claim returns the disk's record as it is once the door has it.
func (v *View) claim(door v1alpha1.Door, pool string, id model.DiskID) (ledger.Disk, error) {
	record := v.record(id)
	if record.Owner.Door == door && record.Pool == pool {
		return record, nil
	}
	d, err := v.snapshot.Find(id)
	if err != nil {
		return record, fmt.Errorf("disk %s is %w: %w", id, model.ErrUnavailable, err)
	}
	if !v.opens(door, pool) || !v.spare(pool, d) {
		return record, fmt.Errorf("%s is %w from pool %q by %s: %s", d.Path, model.ErrUnavailable, pool, door, v.describe(d).Reason)
	}
	record.Owner = model.Owner{Door: door}
	return record, nil
}

func (v *View) opens(door v1alpha1.Door, pool string) bool {
	p := v.pool(pool)
	return p != nil && p.Spec.Whole != nil && slices.Contains(p.Spec.Whole.Via, door)
}

// BindDisks makes a pod the only holder of the disks, durably, and points their
// links at them. Binding the same pod again changes nothing but the links, so
// call it at every container start. The pod's kubelet directory must exist.
//
// A disk that another pod had is handed over only when that pod's directory is
// gone and nothing has it open, and is wiped first unless the Pool says Keep.
// A new disk is read in full first. BindDisks waits for these until ctx ends, and
// then fails with ErrInUse, ErrWiping or ErrReading; the work goes on.
// It also fails with ErrUnavailable or ErrMissing.
func (c *Core) BindDisks(ctx context.Context, pod types.UID, pool string, ids []model.DiskID) error {
	directory, err := c.podDirectory(pod)
	if err == nil {
		_, err = os.Stat(directory)
	}
	if err != nil {
		return fmt.Errorf("cannot follow the life of pod %s: %w", pod, err)
	}
	owner := model.Owner{Door: v1alpha1.DoorDevicePlugin, UID: pod}
	if err := c.checkNoSwap(owner, pool, ids); err != nil {
		return err
	}
	var waiting error
	for {
		changed := c.Changed()
		switch err := c.bind(ctx, owner, directory, pool, ids); {
		case errors.Is(err, model.ErrInUse), errors.Is(err, model.ErrWiping), errors.Is(err, model.ErrReading):
			waiting = err
		case err != nil && ctx.Err() != nil && waiting != nil:
			return waiting
		default:
			return err
		}
		select {
		case <-changed:
		case <-time.After(bindRetry):
		case <-ctx.Done():
			return waiting
		}
	}
}

// checkNoSwap refuses a pod new disks in place of those that it has, which a kubelet
// that has lost its checkpoint gives it. The pod would find its data gone.
func (c *Core) checkNoSwap(owner model.Owner, pool string, ids []model.DiskID) error {
	state := c.ledger.State()
	if !slices.ContainsFunc(ids, func(id model.DiskID) bool { return state.Disks[id].Owner != owner }) {
		return nil
	}
	for _, record := range state.SortedDisks() {
		if record.Owner != owner || record.Pool != pool || slices.Contains(ids, record.ID) {
			continue
		}
		grants, err := checkpoint.Read(c.config.PluginDir)
		if err != nil && !errors.Is(err, os.ErrNotExist) {
			return fmt.Errorf("the kubelet's checkpoint cannot be read: %w", err)
		}
		if !slices.ContainsFunc(grants, func(grant checkpoint.Grant) bool {
			return grant.Pod == owner.UID && slices.Contains(grant.Devices.IDs(), record.ID.Short())
		}) {
			return fmt.Errorf("other disks are %w to %s: its data is on disk %s, which the kubelet has forgotten giving it; "+
				"restore the kubelet's checkpoint, or copy what you need from %s and delete the pod", model.ErrUnavailable, owner, record.ID, c.config.link(record.ID))
		}
	}
	return nil
}

func (c *Core) podDirectory(pod types.UID) (string, error) {
	if c.config.KubeletDir == "" {
		return "", errors.New("the kubelet's directory is not known")
	}
	if !volumeName.MatchString(string(pod)) {
		return "", fmt.Errorf("%w UID", model.ErrInvalid)
	}
	return filepath.Join(c.config.KubeletDir, "pods", string(pod)), nil
}

func (c *Core) bind(ctx context.Context, owner model.Owner, directory, pool string, ids []model.DiskID) error {
	var waiting error
	for _, id := range ids {
		record := c.ledger.State().Disks[id]
		if record.Owner.Door == owner.Door && record.Owner.Named() && record.Owner != owner && record.Pool == pool {
			waiting = errors.Join(waiting, c.release(ctx, id, owner.UID))
		}
	}
	if waiting != nil {
		return waiting
	}
	err := c.take(ctx, ids, func(view *View) error {
		for _, id := range ids {
			record, err := view.claim(owner.Door, pool, id)
			if err != nil {
				return err
			}
			waiting = errors.Join(waiting, view.hand(&record, owner, directory))
			view.state.PutDisk(record)
		}
		return nil
	})
	c.startWipes()
	c.startReads(ids)
	if err := errors.Join(err, waiting); err != nil {
		return err
	}
	if err := c.handOver(ids); err != nil {
		return err
	}
	if err := c.mirror(ctx); err != nil {
		return err
	}
	for _, id := range ids {
		if err := c.link(id); err != nil {
			return err
		}
	}
	return nil
}

// hand moves a disk that the owner's door has as far towards the owner as it can go now.
func (v *View) hand(record *ledger.Disk, owner model.Owner, directory string) error {
	afterUse := v.afterUse(*record)
	switch {
	case record.Owner == owner:
	case record.Owner.Named():
		return fmt.Errorf("disk %s is %w by %s", record.ID, model.ErrInUse, record.Owner)
	case v.failing(record.ID) != "":
		return fmt.Errorf("disk %s is %w: it is failing: %s", record.ID, model.ErrUnavailable, v.failing(record.ID))
	case record.SetAside != "":
		return fmt.Errorf("disk %s is %w: %s", record.ID, model.ErrUnavailable, record.SetAside)
	case record.Content == ledger.Wiping, record.Content == ledger.Used && afterUse != v1alpha1.AfterUseKeep:
		record.Content = ledger.Wiping
		if record.ReservedAt == 0 {
			record.ReservedAt = time.Now().UnixNano()
		}
		return fmt.Errorf("disk %s is %w: %d of %d bytes are done", record.ID, model.ErrWiping, record.WipedBytes, record.SizeBytes)
	default:
		if err := v.checkRaw(*record); err != nil {
			record.ReservedAt = cmp.Or(record.ReservedAt, time.Now().UnixNano())
			return err
		}
	}
	record.Tenancy, record.PodsStamp = model.Tenancy{}, cmp.Or(podsStamp(directory), record.PodsStamp, stampOf(filepath.Dir(directory)))
	record.Owner, record.PodDirectory, record.Content, record.AfterUse, record.ReservedAt = owner, directory, ledger.Used, afterUse, 0
	return nil
}

// afterUse is the Pool's present choice, or else the one that the disk was granted under.
func (v *View) afterUse(record ledger.Disk) v1alpha1.AfterUse {
	if p := v.pool(record.Pool); p != nil && p.Spec.Whole != nil && p.Spec.Whole.AfterUse != "" {
		return p.Spec.Whole.AfterUse
	}
	return record.AfterUse
}
