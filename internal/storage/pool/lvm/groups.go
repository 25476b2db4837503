package lvm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"time"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/host/lvm2"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/disks"
	"berth.io/berth/internal/storage/jobs"
	"berth.io/berth/internal/storage/ledger"
)

// syncPeriod is how often lvm is asked what others have done to a group, and
// a disk that could not join tries again.
const syncPeriod = time.Minute

// lastRetry is the longest pause between a job's tries, each of which runs lvm.
const lastRetry = 30 * time.Second

// Groups finds a node's volume groups, and adds to them the blank disks that their Pools select.
type Groups struct {
	*keeper
	// mu is held for a Sync, and guards situation, which is the reader's at the last one.
	mu        sync.Mutex
	situation string
}

// Resume finishes the joins that a crash interrupted, and finds groups on the disks that probes have read since Recover.
func (m *Groups) Resume(ctx context.Context) {
	for _, record := range m.Ledger.State().SortedDisks() {
		if record.Member.Standing == ledger.Joining {
			m.Disks.Obstruct(record.ID, m.join(ctx, record))
		}
	}
	m.findGroups(ctx)
}

// Sync finds, repairs and extends the groups, if it is due or their situation
// is new. It says whether it did.
func (m *Groups) Sync(ctx context.Context, due bool) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	situation := m.look().situation()
	if !due && situation == m.situation {
		return false
	}
	m.repairGroups(ctx, m.Ledger.State().Groups())
	m.Resume(ctx)
	m.extendGroups(ctx)
	for _, v := range m.Ledger.State().SortedVolumes() {
		if v.Kind == placement.LVM && v.Phase == ledger.Deleting {
			_ = m.Volumes.FinishDeletion(ctx, v.Name) // Check reports one that stays.
		}
	}
	if ctx.Err() == nil {
		m.situation = situation
	}
	return true
}

// repairGroups lets no group wait for another, whose disk may hang.
func (m *Groups) repairGroups(ctx context.Context, names []string) {
	var tasks sync.WaitGroup
	for _, name := range names {
		tasks.Go(func() {
			if err := m.backend.Repair(ctx, name); errors.Is(err, errChecking) {
				m.Log.Info("a volume group waits for thin_check", "group", name)
			} else if err != nil && ctx.Err() == nil {
				m.Log.Error("cannot repair a volume group", "group", name, "error", err)
			}
		})
	}
	tasks.Wait()
}

func (m *Groups) findGroups(ctx context.Context) {
	found, err := m.look().explore(ctx)
	var gained []string
	if err == nil {
		var borrowable map[model.DiskID]string
		err = m.Disks.Take(ctx, nil, func(view *disks.View) error {
			gained = m.backend.at(view).recognize(found)
			borrowable = view.Sharing.Borrowable
			return nil
		})
		if err == nil {
			m.Disks.SetBorrowable(borrowable)
		}
	}
	m.repairGroups(ctx, gained)
	err = errors.Join(err, m.Disks.Take(ctx, nil, func(view *disks.View) error {
		for _, v := range m.backend.at(view).absorb() {
			m.Log.Warn("found a volume that the ledger lacked", "volume", v.Name, "group", v.LVM.Group)
		}
		return nil
	}))
	if err != nil && ctx.Err() == nil {
		m.Log.Error("cannot record volume groups", "error", err)
	}
}

// extendGroups adds to each lvm pool the blank disks that it selects.
func (m *Groups) extendGroups(ctx context.Context) {
	for _, p := range m.Disks.Survey().Pools {
		if p.Spec.LVM == nil || m.backend.kernel().CheckDriver() != nil {
			continue
		}
		for _, d := range m.look().recruits(p) {
			record, err := m.recruit(ctx, p, d)
			if err == nil && record.ID != "" {
				err = m.join(ctx, record)
			}
			if err != nil {
				err = fmt.Errorf("it cannot join its volume group: %w", err)
			}
			m.Disks.Obstruct(d.ID, err)
		}
	}
}

// recruit probes a disk again, and records that it is Joining if it is still blank.
func (m *Groups) recruit(ctx context.Context, p v1alpha1.Pool, d inventory.Disk) (record ledger.Disk, _ error) {
	err := m.Disks.Take(ctx, []model.DiskID{d.ID}, func(view *disks.View) error {
		name := m.backend.at(view).groupOf(p)
		switch g := m.backend.at(view).group(name); {
		case !slices.ContainsFunc(m.backend.at(view).recruits(p), func(now inventory.Disk) bool { return now.Node == d.Node }):
			return nil
		case d.SizeBytes < lvm2.HeaderBytes+lvm2.ExtentBytes:
			return errors.New("it is too small for lvm")
		case name != "" && g.Frozen() != nil:
			return g.Frozen()
		case g.checkRecruit(d) != nil:
			return g.checkRecruit(d)
		}
		record = ledger.Disk{
			ID: d.ID, Pool: p.Name, SizeBytes: d.SizeBytes, Content: ledger.Used, Attachment: disks.Attachment(d),
			Seen:   view.Inventory.Glance(d),
			Owner:  model.Owner{Group: cmp.Or(name, newGroupName(p.Name))},
			Member: ledger.Member{Standing: ledger.Joining, NeedsZeroing: p.Spec.Disks.AllowUnrecognizedData},
		}
		view.State.PutDisk(record)
		return nil
	})
	return record, err
}

// join gives the disk up again if lvm says for certain that it has not joined.
func (m *Groups) join(ctx context.Context, record ledger.Disk) error {
	failpoint.JoinRecorded.Reach()
	d, err := m.Disks.Finder.Find(record)
	if err != nil {
		return err
	}
	// While this is open, the path can lead to no other disk.
	device, err := os.Open(d.Path)
	if err != nil {
		return err
	}
	defer device.Close()
	if err := errors.Join(m.Inventory.Verify(d), m.Ledger.SaveMirror(ctx)); err != nil {
		return err
	}
	err = m.backend.Join(ctx, record, d.Path, groupTags(record.Pool, m.NodeID))
	failpoint.JoinMade.Reach()
	g := m.backend.Group(record.Owner.Group)
	switch i := slices.IndexFunc(g.Disks, func(pv lvm2.Disk) bool { return pv.Path == d.Path }); {
	case g.Err == nil && i >= 0:
		record.Member.Standing, record.Member.UUID = ledger.Joined, g.Disks[i].UUID
		if seen, err := m.Inventory.Observe(ctx, d, false); err == nil {
			record.Seen = seen
		}
		m.Log.Info("added a disk to a pool", "disk", d.Path, "pool", record.Pool)
		err = nil
	case ctx.Err() == nil && (g.Err == nil || errors.Is(g.Err, model.ErrMissing) && len(g.Members) == 1):
		record = ledger.Disk{ID: record.ID, Content: ledger.Blank}
		defer m.Disks.Probe(map[model.DiskID]bool{d.ID: true})
	default:
		return cmp.Or(err, g.Err)
	}
	return errors.Join(err, m.Ledger.PutDisk(record), m.Ledger.SaveMirror(ctx))
}

// watchFill measures the thin pools, and logs the claims that have come to be at risk.
func (m *Groups) watchFill() {
	before := m.look()
	for _, name := range before.State.Groups() {
		m.backend.Measure(name)
	}
	now := m.look()
	for _, v := range now.State.SortedVolumes() {
		if risk := now.Risk(v); risk != nil && before.Risk(v) == nil {
			m.Log.Error("a volume is at risk", "volume", v.Name, "claim", v.ClaimNamespace+"/"+v.ClaimName, "error", risk)
		}
	}
}

// startZeroing zeroes and frees what deleted volumes have left in a group.
func (m *Groups) startZeroing(group string) {
	b := m.backend
	m.Jobs.Start(jobs.Spec{
		Kind: model.JobZero, Key: group, Subject: "volume group " + group, LastRetry: lastRetry,
		Due: func() bool { return !b.NoDriver && len(b.Scrubbable(group)) > 0 },
		Run: func(ctx context.Context, progress jobs.Progress) (all error) {
			names, volumes := b.Scrubbable(group), b.Group(group).Volumes
			var done, total int64
			for _, name := range names {
				total += volumes[name].SizeBytes
			}
			for _, name := range names {
				if err := b.Scrub(ctx, group, name, func(offset, _ int64) { progress(done+offset, total) }); err != nil && ctx.Err() == nil {
					m.Log.Warn("a deleted volume's space has yet to be freed", "volume", group+"/"+name, "error", err)
					all = errors.Join(all, err)
				}
				done += volumes[name].SizeBytes
			}
			return all
		},
	})
}
