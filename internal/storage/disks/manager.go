// Package disks knows a node's disks: which Pool selects each, whether it is blank, and whether it is
// the one that a record is about. It owns their locks, and reads and wipes them as jobs. It never
// trusts a kernel name, nor an ID alone, and never decides who gets a disk.
package disks

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/keylock"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/jobs"
	"berth.io/berth/internal/storage/ledger"
)

// Env is what every part of an open node's storage works with.
type Env struct {
	Host
	Ledger *ledger.Ledger
	Jobs   *jobs.Runner
	// Disks is set by New, and is then had from the Manager's Env.
	Disks *Manager
}

// Manager owns what is known of a node's disks, and their locks. It is safe for concurrent use.
type Manager struct {
	Env
	Finder Finder
	Links  *Links
	Reads  *Reads
	Wipes  *Wipes
	// Groups is set once, before the Manager is used.
	Groups Groups

	// life ends at Close, which waits for the probes.
	life   context.Context
	stop   context.CancelFunc
	probes sync.WaitGroup

	// Nothing probes, grants or releases a disk without its lock.
	locks keylock.Locks[model.DiskID]
	// examining is held while a disk is compared with its record.
	examining keylock.Locks[model.DiskID]
	// surveying is held while the machine is scanned.
	surveying sync.Mutex
	// saving is held while the readings are stored.
	saving sync.Mutex
	// closing is held while Closed changes, or is stored.
	closing sync.Mutex

	// mu guards known. No other lock is taken under it.
	mu    sync.Mutex
	known View
}

// New returns the Manager of the disks in a survey. It ends with life, or at Close.
func New(life context.Context, env Env, survey Survey) *Manager {
	m := &Manager{Env: env, known: View{Survey: survey, Verdicts: map[model.DiskID]inventory.Verdict{}, Obstacles: map[model.DiskID]error{}}}
	m.life, m.stop = context.WithCancel(life)
	m.known.Closed, _ = env.LoadClosed() // Check reports a file that is damaged.
	m.Disks = m
	m.Links, m.Reads, m.Wipes = &Links{Env: m.Env}, &Reads{m.Env}, &Wipes{m.Env}
	m.Finder = Finder{
		inventory: env.Inventory,
		snapshot:  func() *inventory.Snapshot { return m.Survey().Snapshot },
		examine:   func(d inventory.Disk, occasion Occasion) (ledger.Disk, error) { return m.examine(m.life, d, occasion) },
	}
	return m
}

// Close waits for the probes, and records what the disks hold.
func (m *Manager) Close() {
	m.edit(func(*View) bool { m.stop(); return false })
	m.probes.Wait()
	// The last look notes what pods have written, so that the next boot knows their disks again.
	ctx, cancel := context.WithTimeout(context.Background(), lastLook)
	defer cancel()
	inventory.SideBySide(recorded(m.View()), func(_ int, d inventory.Disk) { m.lookAt(ctx, d) })
	m.SaveReadings()
}

// View returns the present state.
func (m *Manager) View() *View {
	m.mu.Lock()
	defer m.mu.Unlock()
	v := m.known
	v.Host, v.State, v.Groups, v.manager = m.Host, m.Ledger.State(), m.Groups, m
	v.Verdicts, v.Obstacles = maps.Clone(v.Verdicts), maps.Clone(v.Obstacles)
	return &v
}

// Survey returns the Pools in force, and the last scan.
func (m *Manager) Survey() Survey {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.known.Survey
}

// edit changes what is known, and announces that if change says that it is news.
func (m *Manager) edit(change func(*View) (news bool)) bool {
	m.mu.Lock()
	news := change(&m.known)
	m.mu.Unlock()
	if news {
		m.Ledger.Announce()
	}
	return news
}

// SetPools scans the machine for these Pools, in place of those that were in force.
func (m *Manager) SetPools(pools []v1alpha1.Pool) error {
	return m.resurvey(func() []v1alpha1.Pool { return pools })
}

// Rescan scans the machine again.
func (m *Manager) Rescan() error {
	return m.resurvey(func() []v1alpha1.Pool { return m.Survey().Pools })
}

// resurvey replaces the survey, and forgets the verdicts on disks that have left it.
func (m *Manager) resurvey(pools func() []v1alpha1.Pool) error {
	m.surveying.Lock()
	defer m.surveying.Unlock()
	s, err := TakeSurvey(m.Inventory, pools())
	if err != nil {
		return err
	}
	m.edit(func(v *View) bool {
		v.Survey = s
		maps.DeleteFunc(v.Verdicts, func(id model.DiskID, _ inventory.Verdict) bool { return len(s.Selectors[id]) == 0 })
		return true
	})
	return nil
}

// Lock waits for the disks' locks.
func (m *Manager) Lock(ctx context.Context, ids ...model.DiskID) (unlock func(), _ error) {
	return m.locks.Lock(ctx, ids...)
}

// Take locks the disks, probes those that have no record, and lets change edit
// the ledger through a View that has those verdicts.
func (m *Manager) Take(ctx context.Context, disks []model.DiskID, change func(*View) error) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	release, err := m.Lock(ctx, disks...)
	if err != nil {
		return err
	}
	defer release()
	for _, id := range disks {
		if d, err := m.Survey().Snapshot.Find(id); err == nil {
			m.probeLocked(ctx, d)
		}
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	return m.Ledger.Commit(func(state ledger.State) error {
		view := m.View()
		view.State = state
		return change(view)
	})
}

// Obstruct notes why work on a disk is waiting, or with nil that it is not.
func (m *Manager) Obstruct(id model.DiskID, obstacle error) {
	if m.edit(func(v *View) bool {
		news := fmt.Sprint(v.Obstacles[id]) != fmt.Sprint(obstacle)
		if v.Obstacles[id] = obstacle; obstacle == nil {
			delete(v.Obstacles, id)
		}
		return news
	}) && obstacle != nil {
		m.Log.Warn("a disk must wait", "disk", id, "error", obstacle)
	}
}

// Follow scans again, because the update's snapshot may be older than the survey.
func (m *Manager) Follow(update inventory.Update) {
	if err := m.Rescan(); err != nil {
		m.Log.Error("cannot scan disks", "error", err)
		return
	}
	m.Links.UpdateAll()
	m.Probe(update.Stale)
}

// OwnsDevice is View.Owns for the disk that has this number now, by any of its
// paths, even if Run has yet to notice it. When in doubt it says yes. A disk that a
// pod had by path before a Pool selected it is not the Pool's until that pod has gone.
func (m *Manager) OwnsDevice(number blockdev.Number) bool {
	numbered := func(d inventory.Disk) bool { return d.Has(number) }
	view := m.View()
	i := slices.IndexFunc(view.Snapshot.Disks, numbered)
	if i < 0 || m.Inventory.Verify(view.Snapshot.Disks[i]) != nil {
		var err error
		if view.Survey, err = TakeSurvey(m.Inventory, view.Pools); err != nil {
			return true
		}
		i = slices.IndexFunc(view.Snapshot.Disks, numbered)
	}
	if i < 0 {
		return false
	}
	d := view.Snapshot.Disks[i]
	return view.Owns(d) && (!d.Guarded || !Unowned(view.State, d))
}
