package storage

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/ledger"
)

// VacateClaim records that the kubelet is done with a ResourceClaim. Unless it is
// Lasting, each of its disks is released once its pods' directories are gone and
// nothing has the disk open. A claim that holds nothing is no error.
func (c *Core) VacateClaim(ctx context.Context, uid types.UID) error {
	owns := false
	err := c.moveOn(ctx, uid, func(t *model.Tenancy) {
		if owns, t.Phase = true, model.Ended; t.Lasting {
			t.Phase = model.Idle
		}
	})
	if err != nil || owns {
		return err
	}
	return c.unguard(diskHolder(claimOwner(uid)), blockdev.Number{}) // It may have been disowned.
}

// NoteClaim adds what a claim has gained since it was granted: pods, and the wish to be Lasting.
func (c *Core) NoteClaim(ctx context.Context, claim ResourceClaim) error {
	return c.moveOn(ctx, claim.UID, func(t *model.Tenancy) {
		if t.Phase != model.Ended {
			t.Lasting, t.Pods = t.Lasting || claim.Lasting, withPods(strings.Fields(t.Pods), claim.Pods)
		}
	})
}

// SuspendClaim is VacateClaim for a claim that could not be read, and so may have
// become Lasting. Its disks are Idle until EndSuspension or EndClaim.
func (c *Core) SuspendClaim(ctx context.Context, uid types.UID) error {
	return c.moveOn(ctx, uid, func(t *model.Tenancy) {
		if t.Phase == model.Prepared {
			t.Phase = model.Idle
		}
	})
}

// EndSuspension lets go of the disks that SuspendClaim kept for a claim that is not Lasting.
func (c *Core) EndSuspension(ctx context.Context, uid types.UID) error {
	return c.moveOn(ctx, uid, func(t *model.Tenancy) {
		if t.Phase == model.Idle && !t.Lasting {
			t.Phase = model.Ended
		}
	})
}

// EndClaim lets go of the disks that a claim has kept since VacateClaim or SuspendClaim.
func (c *Core) EndClaim(ctx context.Context, uid types.UID) error {
	return c.moveOn(ctx, uid, func(t *model.Tenancy) {
		if t.Phase == model.Idle {
			t.Phase, t.Lasting = model.Ended, false
		}
	})
}

// DisownClaims sets aside the disks of every Lasting claim but those that are known, for
// when the claims themselves are lost. They would otherwise pass for deleted. It returns
// those claims, whose device numbers stay guarded until VacateClaim.
func (c *Core) DisownClaims(ctx context.Context, known ...types.UID) (disowned []types.UID, _ error) {
	err := c.commit(func(state ledger.State) error {
		for _, record := range state.Disks {
			if t := record.Tenancy; t.Lasting && !slices.Contains(known, record.Owner.UID) {
				disowned = append(disowned, record.Owner.UID)
				record.Owner, record.Tenancy = model.Owner{}, model.Tenancy{}
				record.SetAside = fmt.Sprintf("it holds the data of ResourceClaim %s/%s, which was lost", t.Namespace, t.Name)
				state.PutDisk(record)
			}
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	c.relink()
	return disowned, c.mirror(ctx)
}

func (c *Core) moveOn(ctx context.Context, uid types.UID, edit func(*model.Tenancy)) error {
	unlock, err := c.volumeLocks.Lock(ctx, claimLock(uid))
	if err != nil {
		return err
	}
	defer unlock()
	return c.commit(func(state ledger.State) error {
		for _, record := range state.Disks {
			if record.Owner != claimOwner(uid) {
				continue
			}
			was := record.Tenancy.Phase
			if edit(&record.Tenancy); record.Tenancy.Phase == model.Ended && was != model.Ended && c.config.KubeletDir != "" {
				record.PodsStamp = stampOf(filepath.Join(c.config.KubeletDir, "pods"))
			}
			state.PutDisk(record)
		}
		return nil
	})
}

func (c Config) podGone(uid string) bool {
	return c.KubeletDir != "" && gone(filepath.Join(c.KubeletDir, "pods", uid))
}

// settleClaims releases the disks of the claims that have ended.
func (c *Core) settleClaims(ctx context.Context) {
	for id, record := range c.ledger.State().Disks {
		if record.Tenancy.Phase != model.Ended {
			continue
		}
		if unlock, busy := c.volumeLocks.Try(claimLock(record.Owner.UID)); busy == nil {
			c.obstruct(id, c.releaseClaimed(ctx, id, record.Owner))
			unlock()
		}
	}
}

func (c *Core) releaseClaimed(ctx context.Context, id model.DiskID, owner model.Owner) error {
	unlock, err := c.diskLocks.Lock(ctx, id)
	if err != nil {
		return err
	}
	defer unlock()
	record := c.ledger.State().Disks[id]
	if record.Owner != owner || record.Tenancy.Phase != model.Ended {
		return nil
	}
	if left, err := c.config.podsLeft(record); err != nil {
		return err
	} else if pods := podsOf(record); !left && len(pods) > 0 {
		lingering := max(0, slices.IndexFunc(pods, func(pod string) bool { return !c.config.podGone(pod) }))
		return fmt.Errorf("the kubelet still has the directory of pod %s", pods[lingering])
	}
	if err := c.unguardDisk(record); err != nil {
		return err
	}
	if _, err := c.whole.Vacate(ctx, record); err != nil {
		return err
	}
	// A disk that was never formatted was blank, so there is nothing to keep.
	if c.View().afterUse(record) == v1alpha1.AfterUseWipe || record.Tenancy.Unformatted {
		record.Content, record.Tenancy.FSType = ledger.Wiping, ""
	} else {
		defer c.whole.Rest(record)
	}
	record.Owner, record.Tenancy, record.PodsStamp = model.Owner{}, model.Tenancy{FSType: record.Tenancy.FSType}, durable.Stamp{}
	if err := c.commit(func(state ledger.State) error { state.PutDisk(record); return nil }); err != nil {
		return err
	}
	c.startWipes()
	return c.link(id)
}
