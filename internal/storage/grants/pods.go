// Package grants records which pod or ResourceClaim holds a whole disk, and takes the disk back
// once its holder has provably gone. It never gives a disk that has an owner to another.
package grants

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
	"berth.io/berth/internal/storage/disks"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/podstate"
	"berth.io/berth/internal/storage/rootdir"
)

// bindRetry is how often Bind looks whether an earlier pod has gone.
const bindRetry = 200 * time.Millisecond

// Pods gives whole disks to pods, through the device plugin API. It is safe for concurrent use.
type Pods struct {
	disks.Env
	grace time.Duration
}

// NewPods returns the Pods of a node. Grace is how long a reserved disk waits for a pod that the kubelet has not recorded.
func NewPods(manager *disks.Manager, grace time.Duration) *Pods {
	return &Pods{manager.Env, grace}
}

// Reserve keeps all of the Pool's disks that are named, or none, for a
// holder that the door cannot name yet, and withdraws them from the other doors.
// It accepts whatever Offers lists, even a disk that an earlier pod still holds,
// and never wipes. It fails with model.ErrUnavailable.
//
// Settle ends a reservation once its grace has passed, unless the kubelet's
// checkpoint gives the disk to a pod that exists.
func (p *Pods) Reserve(ctx context.Context, door v1alpha1.Door, pool string, ids []model.DiskID) error {
	return p.Disks.Take(ctx, ids, func(view *disks.View) error {
		for _, id := range ids {
			record, err := claim(view, door, pool, id)
			if err != nil {
				return err
			}
			record.ReservedAt = time.Now().UnixNano()
			view.State.PutDisk(record)
		}
		return nil
	})
}

// claim returns the disk's record as it is once the door has it.
func claim(v *disks.View, door v1alpha1.Door, pool string, id model.DiskID) (ledger.Disk, error) {
	record := v.Record(id)
	if record.Owner.Door == door && record.Pool == pool {
		return record, nil
	}
	d, err := v.Snapshot.Find(id)
	if err != nil {
		return record, fmt.Errorf("disk %s is %w: %w", id, model.ErrUnavailable, err)
	}
	if !v.Opens(door, pool) || !v.Spare(pool, d) {
		return record, fmt.Errorf("%s is %w from pool %q by %s: %s", d.Path, model.ErrUnavailable, pool, door, v.Describe(d).Reason)
	}
	record.Owner = model.Owner{Door: door}
	return record, nil
}

// Bind makes a pod the only holder of the disks, durably, and points their
// links at them. Binding the same pod again changes nothing but the links, so
// call it at every container start. The pod's kubelet directory must exist.
//
// A disk that another pod had is handed over only when that pod's directory is
// gone and nothing has it open, and is wiped first unless the Pool says Keep.
// A new disk is read in full first. Bind waits for these until ctx ends, and
// then fails with model.ErrInUse, model.ErrWiping or model.ErrReading; the work goes on.
// It also fails with model.ErrUnavailable or model.ErrMissing.
func (p *Pods) Bind(ctx context.Context, pod types.UID, pool string, ids []model.DiskID) error {
	directory, err := p.Kubelet.Directory(pod)
	if err == nil {
		_, err = os.Stat(directory)
	}
	if err != nil {
		return fmt.Errorf("cannot follow the life of pod %s: %w", pod, err)
	}
	owner := model.Owner{Door: v1alpha1.DoorDevicePlugin, UID: pod}
	if err := p.checkNoSwap(owner, pool, ids); err != nil {
		return err
	}
	var waiting error
	for {
		changed := p.Ledger.Changed()
		switch err := p.bind(ctx, owner, directory, pool, ids); {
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
func (p *Pods) checkNoSwap(owner model.Owner, pool string, ids []model.DiskID) error {
	state := p.Ledger.State()
	if !slices.ContainsFunc(ids, func(id model.DiskID) bool { return state.Disks[id].Owner != owner }) {
		return nil
	}
	for _, record := range state.SortedDisks() {
		if record.Owner != owner || record.Pool != pool || slices.Contains(ids, record.ID) {
			continue
		}
		grants, err := checkpoint.Read(p.Kubelet.PluginDir)
		if err != nil && !errors.Is(err, os.ErrNotExist) {
			return fmt.Errorf("the kubelet's checkpoint cannot be read: %w", err)
		}
		if !slices.ContainsFunc(grants, func(grant checkpoint.Grant) bool {
			return grant.Pod == owner.UID && slices.Contains(grant.Devices.IDs(), record.ID.Short())
		}) {
			return fmt.Errorf("other disks are %w to %s: its data is on disk %s, which the kubelet has forgotten giving it; "+
				"restore the kubelet's checkpoint, or copy what you need from %s and delete the pod", model.ErrUnavailable, owner, record.ID, p.Root.Link(record.ID))
		}
	}
	return nil
}

func (p *Pods) bind(ctx context.Context, owner model.Owner, directory, pool string, ids []model.DiskID) error {
	var waiting error
	for _, id := range ids {
		record := p.Ledger.State().Disks[id]
		if record.Owner.Door == owner.Door && record.Owner.Named() && record.Owner != owner && record.Pool == pool {
			waiting = errors.Join(waiting, p.release(ctx, id, owner.UID))
		}
	}
	if waiting != nil {
		return waiting
	}
	err := p.Disks.Take(ctx, ids, func(view *disks.View) error {
		for _, id := range ids {
			record, err := claim(view, owner.Door, pool, id)
			if err != nil {
				return err
			}
			waiting = errors.Join(waiting, hand(view, &record, owner, directory))
			view.State.PutDisk(record)
		}
		return nil
	})
	p.Disks.Wipes.Start()
	p.Disks.Reads.Start(ids...)
	if err := errors.Join(err, waiting); err != nil {
		return err
	}
	if err := p.Disks.HandOver(ctx, ids); err != nil {
		return err
	}
	for _, id := range ids {
		if err := p.Disks.Links.Update(id); err != nil {
			return err
		}
	}
	return nil
}

// hand moves a disk that the owner's door has as far towards the owner as it can go now.
func hand(v *disks.View, record *ledger.Disk, owner model.Owner, directory string) error {
	afterUse := v.AfterUse(*record)
	switch {
	case record.Owner == owner:
	case record.Owner.Named():
		return fmt.Errorf("disk %s is %w by %s", record.ID, model.ErrInUse, record.Owner)
	case v.Failing(record.ID) != "":
		return fmt.Errorf("disk %s is %w: it is failing: %s", record.ID, model.ErrUnavailable, v.Failing(record.ID))
	case record.SetAside != "":
		return fmt.Errorf("disk %s is %w: %s", record.ID, model.ErrUnavailable, record.SetAside)
	case record.Content == ledger.Wiping, record.Content == ledger.Used && afterUse != v1alpha1.AfterUseKeep:
		record.Content = ledger.Wiping
		record.ReservedAt = cmp.Or(record.ReservedAt, time.Now().UnixNano())
		return fmt.Errorf("disk %s is %w: %d of %d bytes are done", record.ID, model.ErrWiping, record.WipedBytes, record.SizeBytes)
	default:
		if err := v.CheckRaw(*record); err != nil {
			record.ReservedAt = cmp.Or(record.ReservedAt, time.Now().UnixNano())
			return err
		}
	}
	record.Tenancy, record.PodsStamp = model.Tenancy{}, cmp.Or(podstate.Stamp(directory), record.PodsStamp, rootdir.StampOf(filepath.Dir(directory)))
	record.Owner, record.PodDirectory, record.Content, record.AfterUse, record.ReservedAt = owner, directory, ledger.Used, afterUse, 0
	return nil
}
