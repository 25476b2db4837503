package storage

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/host/lvm2"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool/lvm"
	"berth.io/berth/internal/storage/pool/whole"
)

// syncPeriod is how often lvm is asked what others have done to a group, and
// a disk that could not join tries again.
const syncPeriod = time.Minute

// keepGroups follows volume groups and their disks until ctx ends.
func (c *Core) keepGroups(ctx context.Context) {
	ticker := time.NewTicker(tendPeriod)
	defer ticker.Stop()
	for last := time.Now(); ; {
		changed := c.Changed()
		if due := time.Since(last) > syncPeriod; c.syncVolumeGroups(ctx, due) {
			last = time.Now()
		}
		for _, name := range c.ledger.State().Groups() {
			c.startScrub(name)
			c.startDrain(name)
		}
		select {
		case <-changed:
		case <-ticker.C:
			c.watchFill()
		case <-ctx.Done():
			return
		}
	}
}

// watchFill measures the thin pools, and logs the claims that have come to be at risk.
func (c *Core) watchFill() {
	before := c.View()
	for _, name := range before.state.Groups() {
		c.backends.lvm.Measure(name)
	}
	now := c.View()
	for _, v := range now.state.SortedVolumes() {
		if risk := now.risk(v); risk != nil && before.risk(v) == nil {
			c.config.Log.Error("a volume is at risk", "volume", v.Name, "claim", v.ClaimNamespace+"/"+v.ClaimName, "error", risk)
		}
	}
}

// situation sums up the Pools and disks on which the groups depend.
func (v *View) situation() string {
	var b strings.Builder
	suspects := v.suspects()
	for _, p := range v.pools {
		if p.Spec.LVM != nil {
			fmt.Fprintln(&b, p.Name, p.Spec.LVM.VolumeGroup)
		}
	}
	for _, d := range v.snapshot.Disks {
		p := v.poolOf(d.ID)
		if p != nil && p.Spec.LVM != nil && v.takeable(d) || v.state.Disks[d.ID].Owner.Group != "" ||
			slices.ContainsFunc(suspects, func(s inventory.Disk) bool { return s.ID == d.ID }) {
			fmt.Fprintln(&b, d.ID, d.Node, d.Fault, v.cleared(d.ID))
		}
	}
	return b.String()
}

// syncVolumeGroups finds, repairs and extends the groups, if it is due or their situation
// is new. It says whether it did.
func (c *Core) syncVolumeGroups(ctx context.Context, due bool) bool {
	c.grouping.Lock()
	defer c.grouping.Unlock()
	situation := c.View().situation()
	if !due && situation == c.situation {
		return false
	}
	c.repairGroups(ctx, c.ledger.State().Groups())
	c.finishJoins(ctx)
	c.findGroups(ctx)
	c.extendGroups(ctx)
	for _, v := range c.ledger.State().SortedVolumes() {
		if v.Kind == placement.LVM && v.Phase == ledger.Deleting {
			_ = c.finishDeletion(ctx, v.Name) // Check reports one that stays.
		}
	}
	if ctx.Err() == nil {
		c.situation = situation
	}
	return true
}

// repairGroups lets no group wait for another, whose disk may hang.
func (c *Core) repairGroups(ctx context.Context, names []string) {
	var tasks sync.WaitGroup
	for _, name := range names {
		tasks.Go(func() {
			if err := c.backends.lvm.Repair(ctx, name); err != nil && ctx.Err() == nil {
				c.config.Log.Error("cannot repair a volume group", "group", name, "error", err)
			}
		})
	}
	tasks.Wait()
}

func (c *Core) findGroups(ctx context.Context) {
	found, err := c.View().explore(ctx)
	var gained []string
	if err == nil {
		var borrowable map[model.DiskID]string
		err = c.take(ctx, nil, func(view *View) error {
			gained = view.recognize(found)
			borrowable = view.sharing.borrowable
			return nil
		})
		if err == nil {
			c.editSharing(func(s *sharing) { s.borrowable = borrowable })
		}
	}
	c.repairGroups(ctx, gained)
	if err = errors.Join(err, c.absorb(ctx)); err != nil && ctx.Err() == nil {
		c.config.Log.Error("cannot record volume groups", "error", err)
	}
}

func (c *Core) absorb(ctx context.Context) error {
	return c.take(ctx, nil, func(view *View) error {
		for _, v := range view.absorb() {
			c.config.Log.Warn("found a volume that the ledger lacked", "volume", v.Name, "group", v.LVM.Group)
		}
		return nil
	})
}

func (c *Core) finishJoins(ctx context.Context) {
	for _, record := range c.ledger.State().SortedDisks() {
		if record.Member.Standing == ledger.Joining {
			c.obstruct(record.ID, c.join(ctx, record))
		}
	}
}

// extendGroups adds to each lvm pool the blank disks that it selects.
func (c *Core) extendGroups(ctx context.Context) {
	for _, p := range c.Pools() {
		if p.Spec.LVM == nil || c.View().tool(nil).CheckDriver() != nil {
			continue
		}
		for _, d := range c.View().recruits(p) {
			record, err := c.recruit(ctx, p, d)
			if err == nil && record.ID != "" {
				err = c.join(ctx, record)
			}
			c.obstruct(d.ID, err)
		}
	}
}

// recruit probes a disk again, and records that it is Joining if it is still blank.
func (c *Core) recruit(ctx context.Context, p v1alpha1.Pool, d inventory.Disk) (record ledger.Disk, _ error) {
	err := c.take(ctx, []model.DiskID{d.ID}, func(view *View) error {
		name := view.groupOf(p)
		switch g := view.group(name); {
		case !slices.ContainsFunc(view.recruits(p), func(now inventory.Disk) bool { return now.Node == d.Node }):
			return nil
		case d.SizeBytes < lvm2.HeaderBytes+lvm2.ExtentBytes:
			return errors.New("it is too small for lvm")
		case name != "" && g.Frozen() != nil:
			return g.Frozen()
		}
		record = ledger.Disk{
			ID: d.ID, Pool: p.Name, SizeBytes: d.SizeBytes, Content: ledger.Used, Attachment: whole.Attachment(d),
			Seen:   view.config.Inventory.Glance(d),
			Owner:  model.Owner{Group: cmp.Or(name, lvm.NewGroupName(p.Name))},
			Member: ledger.Member{Standing: ledger.Joining, NeedsZeroing: p.Spec.Disks.AllowUnrecognizedData},
		}
		view.state.PutDisk(record)
		return nil
	})
	return record, err
}

// join gives the disk up again if lvm says for certain that it has not joined.
func (c *Core) join(ctx context.Context, record ledger.Disk) error {
	failpoint.JoinRecorded.Reach()
	d, err := c.whole.Find(record)
	if err != nil {
		return err
	}
	// While this is open, the path can lead to no other disk.
	pin, err := os.Open(d.Path)
	if err != nil {
		return err
	}
	defer pin.Close()
	if err := errors.Join(c.config.Inventory.Verify(d), c.mirror(ctx)); err != nil {
		return err
	}
	err = c.backends.lvm.Join(ctx, record, d.Path, lvm.GroupTags(record.Pool, c.config.NodeID))
	failpoint.JoinMade.Reach()
	g := c.backends.lvm.Group(record.Owner.Group)
	switch i := slices.IndexFunc(g.Disks, func(pv lvm2.Disk) bool { return pv.Path == d.Path }); {
	case g.Err == nil && i >= 0:
		record.Member.Standing, record.Member.UUID = ledger.Joined, g.Disks[i].UUID
		if seen, err := c.config.Inventory.Observe(ctx, d, false); err == nil {
			record.Seen = seen
		}
		c.config.Log.Info("added a disk to a pool", "disk", d.Path, "pool", record.Pool)
		err = nil
	case ctx.Err() == nil && (g.Err == nil || errors.Is(g.Err, model.ErrMissing) && len(g.Members) == 1):
		record = ledger.Disk{ID: record.ID, Content: ledger.Blank}
		defer c.probe(map[model.DiskID]bool{d.ID: true})
	default:
		return cmp.Or(err, g.Err)
	}
	return errors.Join(err, c.editDisk(record.ID, func(d *ledger.Disk) { *d = record }), c.mirror(ctx))
}
