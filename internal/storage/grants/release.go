package grants

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/host/kubeletdir/checkpoint"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/podstate"
)

// release takes a disk from a pod that has gone, or fails with model.ErrInUse. If an
// heir is named, the disk stays reserved, and is left alone if the heir has it.
func (p *Pods) release(ctx context.Context, id model.DiskID, heir types.UID) error {
	unlock, err := p.Disks.Lock(ctx, id)
	if err != nil {
		return err
	}
	defer unlock()
	record := p.Ledger.State().Disks[id]
	if record.Owner.UID == "" || record.Owner.UID == heir {
		return nil
	}
	if left, err := p.Kubelet.Left(record); err != nil {
		return fmt.Errorf("disk %s is %w: %w", id, model.ErrInUse, err)
	} else if !left {
		return fmt.Errorf("disk %s is %w by %s", id, model.ErrInUse, record.Owner)
	}
	if err = p.Disks.Links.Unguard(record); err == nil {
		_, err = p.Disks.Finder.Vacate(ctx, record)
	}
	p.Disks.Obstruct(id, err)
	if err != nil {
		return err
	}
	if heir != "" {
		record.ReservedAt = time.Now().UnixNano()
	}
	record.Owner.UID, record.PodDirectory, record.PodsStamp = "", "", durable.Stamp{}
	if record.ReservedAt == 0 {
		record.Owner = model.Owner{}
	}
	if p.Disks.View().AfterUse(record) == v1alpha1.AfterUseWipe {
		record.Content = ledger.Wiping
	} else {
		defer p.Disks.Finder.Rest(record)
	}
	if err := p.Ledger.PutDisk(record); err != nil {
		return err
	}
	p.Disks.Wipes.Start()
	return p.Disks.Links.Update(id)
}

// Settle ends the grants of pods that have gone, and the reservations that no
// pod came for. While the kubelet's checkpoint is unreadable it ends none.
func (p *Pods) Settle(ctx context.Context) {
	p.StampPods(false)
	p.noteStrays()
	grants := sync.OnceValues(func() ([]checkpoint.Grant, error) { return checkpoint.Read(p.Kubelet.PluginDir) })
	for id, record := range p.Ledger.State().Disks {
		left := record.Owner.UID != "" && p.Kubelet.OwnerLeft(record)
		overdue := !record.Owner.Named() && time.Since(time.Unix(0, record.ReservedAt)).Abs() > p.grace
		if record.Owner.Door != v1alpha1.DoorDevicePlugin || p.Kubelet.Dir == "" || !left && !overdue {
			continue
		}
		switch grants, err := grants(); {
		case err != nil && !errors.Is(err, fs.ErrNotExist):
			p.Disks.Obstruct(id, fmt.Errorf("the kubelet's checkpoint cannot be read: %w", err))
		case left:
			_ = p.release(ctx, id, "") // It is noted, and the next round tries again.
		case !p.promised(id, grants):
			if err := p.lapse(ctx, record); err != nil {
				p.Disks.Obstruct(id, err)
			}
		}
	}
}

// promised says whether the kubelet has given the disk to a pod that may exist.
func (p *Pods) promised(id model.DiskID, grants []checkpoint.Grant) bool {
	name := id.Short()
	return slices.ContainsFunc(grants, func(grant checkpoint.Grant) bool {
		directory, _ := p.Kubelet.Directory(grant.Pod)
		return slices.Contains(grant.Devices.IDs(), name) && !podstate.Absent(directory)
	})
}

// lapse ends a reservation, unless it was renewed or taken up since it was read.
func (p *Pods) lapse(ctx context.Context, seen ledger.Disk) error {
	unlock, err := p.Disks.Lock(ctx, seen.ID)
	if err != nil {
		return err
	}
	defer unlock()
	return p.Ledger.EditDisks(func(record *ledger.Disk) {
		if record.ID == seen.ID && record.Owner == seen.Owner && record.ReservedAt == seen.ReservedAt {
			record.Owner, record.ReservedAt = model.Owner{}, 0
		}
	})
}

// StampPods records which directory the pods of held disks are in. At a start it does so for
// all, since the directory may have been copied. Later, a pod's directory may be one that a
// kubelet on an empty directory made only to fail the pod, so a stamp is left to Bind to change.
func (p *Pods) StampPods(starting bool) {
	for id, seen := range p.Ledger.State().Disks {
		if !starting && seen.PodsStamp != (durable.Stamp{}) {
			continue
		}
		for _, directory := range p.Kubelet.Directories(seen) {
			stamp := podstate.Stamp(directory)
			if stamp == (durable.Stamp{}) || stamp == seen.PodsStamp {
				continue
			}
			err := p.Ledger.EditDisks(func(record *ledger.Disk) {
				if record.ID == id && record.Owner == seen.Owner && record.PodsStamp == seen.PodsStamp {
					record.PodsStamp = stamp
				}
			})
			if err != nil && starting { // Run tries again.
				p.Log.Warn("cannot record where a disk's pod is", "disk", id, "error", err)
			}
			break
		}
	}
}

// noteStrays tells the log and the doors of the disks by limit that Kubelet.Strayed sets aside, or no longer does.
func (p *Pods) noteStrays() {
	view := p.Disks.View()
	for id, record := range view.State.Disks {
		if record.PodDirectory == "" {
			continue
		}
		noted := errors.Is(view.Obstacles[id], podstate.ErrOtherDirectory)
		if err := p.Kubelet.Strayed(record); err != nil || noted {
			p.Disks.Obstruct(id, err)
		}
	}
}
