package grants

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/guards"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/podstate"
	"berth.io/berth/internal/storage/rootdir"
)

// Vacate records that the kubelet is done with a ResourceClaim. Unless it is
// Lasting, each of its disks is released once its pods' directories are gone and
// nothing has the disk open. A claim that holds nothing is no error.
func (c *Claims) Vacate(ctx context.Context, uid types.UID) error {
	owns := false
	err := c.moveOn(ctx, uid, func(t *model.Tenancy) {
		if owns, t.Phase = true, model.Ended; t.Lasting {
			t.Phase = model.Idle
		}
	})
	if err != nil || owns {
		return err
	}
	return c.Guards.Remove(guards.DiskHolder(model.ClaimOwner(uid)), blockdev.Number{}) // It may have been disowned.
}

// Note adds what a claim has gained since it was granted: pods, and the wish to be Lasting.
func (c *Claims) Note(ctx context.Context, claim ResourceClaim) error {
	return c.moveOn(ctx, claim.UID, func(t *model.Tenancy) {
		if t.Phase != model.Ended {
			t.Lasting, t.Pods = t.Lasting || claim.Lasting, withPods(strings.Fields(t.Pods), claim.Pods)
		}
	})
}

// Suspend is Vacate for a claim that could not be read, and so may have
// become Lasting. Its disks are Idle until EndSuspension or End.
func (c *Claims) Suspend(ctx context.Context, uid types.UID) error {
	return c.moveOn(ctx, uid, func(t *model.Tenancy) {
		if t.Phase == model.Prepared {
			t.Phase = model.Idle
		}
	})
}

// EndSuspension lets go of the disks that Suspend kept for a claim that is not Lasting.
func (c *Claims) EndSuspension(ctx context.Context, uid types.UID) error {
	return c.moveOn(ctx, uid, func(t *model.Tenancy) {
		if t.Phase == model.Idle && !t.Lasting {
			t.Phase = model.Ended
		}
	})
}

// End lets go of the disks that a claim has kept since Vacate or Suspend.
func (c *Claims) End(ctx context.Context, uid types.UID) error {
	return c.moveOn(ctx, uid, func(t *model.Tenancy) {
		if t.Phase == model.Idle {
			t.Phase, t.Lasting = model.Ended, false
		}
	})
}

// Disown sets aside the disks of every Lasting claim but those that are known, for
// when the claims themselves are lost. They would otherwise pass for deleted. It returns
// those claims, whose device numbers stay guarded until Vacate.
func (c *Claims) Disown(ctx context.Context, known ...types.UID) (disowned []types.UID, _ error) {
	err := c.Ledger.EditDisks(func(record *ledger.Disk) {
		if t := record.Tenancy; t.Lasting && !slices.Contains(known, record.Owner.UID) {
			disowned = append(disowned, record.Owner.UID)
			record.Owner, record.Tenancy = model.Owner{}, model.Tenancy{}
			record.SetAside = fmt.Sprintf("it holds the data of ResourceClaim %s/%s, which was lost", t.Namespace, t.Name)
		}
	})
	if err != nil {
		return nil, err
	}
	c.Disks.Links.UpdateAll()
	return disowned, c.Ledger.SaveMirror(ctx)
}

// Unguard is for a ResourceClaim that the kubelet has unprepared. The disks
// that the ledger gives it stay guarded until its pods' directories are gone too.
func (c *Claims) Unguard(claim types.UID) error {
	err := c.Guards.Remove(guards.ClaimDevices(claim), blockdev.Number{})
	if !slices.ContainsFunc(c.Ledger.State().SortedDisks(), func(d ledger.Disk) bool { return d.Owner == model.ClaimOwner(claim) }) {
		err = errors.Join(err, c.Guards.Remove(guards.DiskHolder(model.ClaimOwner(claim)), blockdev.Number{}))
	}
	return err
}

func (c *Claims) moveOn(ctx context.Context, uid types.UID, edit func(*model.Tenancy)) error {
	unlock, err := c.locks.Lock(ctx, uid)
	if err != nil {
		return err
	}
	defer unlock()
	return c.Ledger.EditDisks(func(record *ledger.Disk) {
		if record.Owner != model.ClaimOwner(uid) {
			return
		}
		was := record.Tenancy.Phase
		if edit(&record.Tenancy); record.Tenancy.Phase == model.Ended && was != model.Ended && c.Kubelet.Dir != "" {
			record.PodsStamp = rootdir.StampOf(filepath.Join(c.Kubelet.Dir, "pods"))
		}
	})
}

// Settle releases the disks of the claims that have ended.
func (c *Claims) Settle(ctx context.Context) {
	for id, record := range c.Ledger.State().Disks {
		if record.Tenancy.Phase != model.Ended {
			continue
		}
		if unlock, busy := c.locks.Try(record.Owner.UID); busy == nil {
			c.Disks.Obstruct(id, c.releaseClaimed(ctx, id, record.Owner))
			unlock()
		}
	}
}

func (c *Claims) releaseClaimed(ctx context.Context, id model.DiskID, owner model.Owner) error {
	unlock, err := c.Disks.Lock(ctx, id)
	if err != nil {
		return err
	}
	defer unlock()
	record := c.Ledger.State().Disks[id]
	if record.Owner != owner || record.Tenancy.Phase != model.Ended {
		return nil
	}
	if left, err := c.Kubelet.Left(record); err != nil {
		return err
	} else if pods := podstate.PodsOf(record); !left && len(pods) > 0 {
		lingering := max(0, slices.IndexFunc(pods, func(pod string) bool { return !c.Kubelet.Gone(pod) }))
		return fmt.Errorf("the kubelet still has the directory of pod %s", pods[lingering])
	}
	if err := c.Disks.Links.Unguard(record); err != nil {
		return err
	}
	if _, err := c.Disks.Finder.Vacate(ctx, record); err != nil {
		return err
	}
	// A disk that was never formatted was blank, so there is nothing to keep.
	if c.Disks.View().AfterUse(record) == v1alpha1.AfterUseWipe || record.Tenancy.Unformatted {
		record.Content, record.Tenancy.FSType = ledger.Wiping, ""
	} else {
		defer c.Disks.Finder.Rest(record)
	}
	record.Owner, record.Tenancy, record.PodsStamp = model.Owner{}, model.Tenancy{FSType: record.Tenancy.FSType}, durable.Stamp{}
	if err := c.Ledger.PutDisk(record); err != nil {
		return err
	}
	c.Disks.Wipes.Start()
	return c.Disks.Links.Update(id)
}
