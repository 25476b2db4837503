package storage

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/host/kubeletdir/checkpoint"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/ledger"
)

// gone says whether a pod's directory is absent, which podsLeft needs for proof. If the one
// above it is missing too, the kubelet's directory may only be unmounted.
func gone(podDirectory string) bool {
	if _, err := os.Lstat(podDirectory); podDirectory == "" || !errors.Is(err, fs.ErrNotExist) {
		return false
	}
	_, err := os.Stat(filepath.Dir(podDirectory))
	return err == nil
}

// release takes a disk from a pod that has gone, or fails with ErrInUse. If an
// heir is named, the disk stays reserved, and is left alone if the heir has it.
func (c *Core) release(ctx context.Context, id model.DiskID, heir types.UID) error {
	unlock, err := c.diskLocks.Lock(ctx, id)
	if err != nil {
		return err
	}
	defer unlock()
	record := c.ledger.State().Disks[id]
	if record.Owner.UID == "" || record.Owner.UID == heir {
		return nil
	}
	if left, err := c.config.podsLeft(record); err != nil {
		return fmt.Errorf("disk %s is %w: %w", id, model.ErrInUse, err)
	} else if !left {
		return fmt.Errorf("disk %s is %w by %s", id, model.ErrInUse, record.Owner)
	}
	if err = c.unguardDisk(record); err == nil {
		_, err = c.whole.Vacate(ctx, record)
	}
	c.obstruct(id, err)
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
	if c.View().afterUse(record) == v1alpha1.AfterUseWipe {
		record.Content = ledger.Wiping
	} else {
		defer c.whole.Rest(record)
	}
	if err := c.commit(func(state ledger.State) error { state.PutDisk(record); return nil }); err != nil {
		return err
	}
	c.startWipes()
	return c.link(id)
}

// obstruct notes why a disk's release or wipe is waiting, or with nil that it is not.
func (c *Core) obstruct(id model.DiskID, obstacle error) {
	c.mu.Lock()
	news := fmt.Sprint(c.obstacles[id]) != fmt.Sprint(obstacle)
	if c.obstacles[id] = obstacle; obstacle == nil {
		delete(c.obstacles, id)
	}
	c.mu.Unlock()
	if news && obstacle != nil {
		c.config.Log.Warn("a disk must wait", "disk", id, "error", obstacle)
	}
	if news {
		c.announce()
	}
}

// settle ends the grants of pods that have gone, and the reservations that no
// pod came for. While the kubelet's checkpoint is unreadable it ends none.
func (c *Core) settle(ctx context.Context) {
	c.stampPods(false)
	c.noteStrays()
	grants := sync.OnceValues(func() ([]checkpoint.Grant, error) {
		grants, err := checkpoint.Read(c.config.PluginDir)
		if errors.Is(err, fs.ErrNotExist) {
			return nil, nil
		}
		return grants, err
	})
	for id, record := range c.ledger.State().Disks {
		left := record.Owner.UID != "" && c.config.left(record)
		overdue := !record.Owner.Named() && time.Since(time.Unix(0, record.ReservedAt)).Abs() > c.config.ReservationGrace
		if record.Owner.Door != v1alpha1.DoorDevicePlugin || c.config.KubeletDir == "" || !left && !overdue {
			continue
		}
		switch grants, err := grants(); {
		case err != nil:
			c.obstruct(id, fmt.Errorf("the kubelet's checkpoint cannot be read: %w", err))
		case left:
			_ = c.release(ctx, id, "") // It is noted, and the next round tries again.
		case !c.promised(id, grants):
			if err := c.lapse(ctx, record); err != nil {
				c.obstruct(id, err)
			}
		}
	}
}

// promised says whether the kubelet has given the disk to a pod that may exist.
func (c *Core) promised(id model.DiskID, grants []checkpoint.Grant) bool {
	name := id.Short()
	return slices.ContainsFunc(grants, func(grant checkpoint.Grant) bool {
		directory, _ := c.podDirectory(grant.Pod)
		return slices.Contains(grant.Devices.IDs(), name) && !gone(directory)
	})
}

// lapse ends a reservation, unless it was renewed or taken up since it was read.
func (c *Core) lapse(ctx context.Context, seen ledger.Disk) error {
	unlock, err := c.diskLocks.Lock(ctx, seen.ID)
	if err != nil {
		return err
	}
	defer unlock()
	return c.commit(func(state ledger.State) error {
		if record := state.Disks[seen.ID]; record.Owner == seen.Owner && record.ReservedAt == seen.ReservedAt {
			record.Owner, record.ReservedAt = model.Owner{}, 0
			state.PutDisk(record)
		}
		return nil
	})
}
