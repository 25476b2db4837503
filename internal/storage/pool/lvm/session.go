package lvm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"sync"

	"berth.io/berth/internal/base/keylock"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/host/lvm2"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/ledger"
)

// Reports keeps each group's latest Report. Its zero value is ready.
type Reports struct {
	mu sync.Mutex
	// reports is replaced, never changed.
	reports map[string]Report
	turns   keylock.Locks[string]
	// dumps is held for each thin pool while a snapshot of its metadata is read.
	dumps keylock.Locks[string]
}

// Copy returns the reports as they are now, and calls also at the same moment.
func (r *Reports) Copy(also func()) *Reports {
	r.mu.Lock()
	defer r.mu.Unlock()
	also()
	return &Reports{reports: r.reports}
}

// edit says whether the report has changed.
func (r *Reports) edit(group string, edit func(*Report)) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	old, report := r.reports[group], r.reports[group]
	edit(&report)
	next := map[string]Report{}
	maps.Copy(next, r.reports)
	r.reports, next[group] = next, report
	return !reflect.DeepEqual(old, report)
}

// Backend makes, grows, copies and erases volumes. A volume stays active from its first use
// until it is erased, so staging it again runs no program.
type Backend struct{ Client }

// Client changes volume groups through lvm, one change of a group at a time, and keeps their Reports current.
type Client struct {
	// Life bounds the calls that have no context of their own.
	Life    context.Context
	Host    blockdev.Host
	Reports *Reports
	// NoDriver is lvm's: volumes then have extents and tags, and no devices.
	NoDriver bool
	State    func() ledger.State
	// Find returns the disk that a record is about, as it is attached now.
	Find    func(ledger.Disk) (inventory.Disk, error)
	Failing func(model.DiskID) bool
	// Changed is called when a report has.
	Changed func()
}

// Group returns what is known of a group now.
func (b Client) Group(name string) Group {
	// Were the ledger older than the Report, a volume in the making would look like a deleted one.
	var state ledger.State
	report := b.Reports.Copy(func() { state = b.State() }).reports[name]
	g := Group{Report: report, State: state, Members: state.Members(name), Failing: b.Failing}
	if g.Name = name; g.UUID == "" {
		g.Err = cmp.Or(g.Err, fmt.Errorf("volume group %s is %w", name, model.ErrMissing))
	}
	return g
}

// tool reads the group's disks that are attached, and no others.
func (b Client) tool(g Group) lvm2.Tool {
	tool := b.kernel()
	for _, record := range g.Members {
		if d, err := b.Find(record); err == nil {
			tool.Devices = append(tool.Devices, d.Path)
		}
	}
	return tool
}

func (b Client) kernel() lvm2.Tool { return lvm2.Tool{NoDriver: b.NoDriver} }

func (b Client) edit(group string, edit func(*Report)) {
	if b.Reports.edit(group, edit) && b.Changed != nil {
		b.Changed()
	}
}

// session is one turn at changing a group. Its Report is the only one in the making.
type session struct {
	Group
	backend Client
	tool    lvm2.Tool
	// current says that the Report allows for all that the session did.
	current bool
}

// change gives do its turn, and then reads the group again unless the Report is current.
func (b Client) change(ctx context.Context, group string, do func(*session) error) error {
	if b.Group(group).Checking {
		return errChecking
	}
	release, err := b.Reports.turns.Lock(ctx, group)
	if err != nil {
		return err
	}
	defer release()
	s := &session{Group: b.Group(group), backend: b}
	s.tool = b.tool(s.Group)
	// A disk that has come back, or has a new name, makes the Report's paths wrong.
	var paths []string
	for _, d := range s.Disks {
		if d.Path != "" {
			paths = append(paths, d.Path)
		}
	}
	if s.Err != nil || !slices.Equal(slices.Sorted(slices.Values(paths)), slices.Sorted(slices.Values(s.tool.Devices))) {
		s.reload(ctx)
	}
	err = do(s)
	if err != nil || !s.current {
		s.reload(context.WithoutCancel(ctx))
	}
	return err
}

// existing returns a logical volume that is to be changed.
func (s *session) existing(name string) (lvm2.Volume, error) {
	lv, exists := s.Volumes[name]
	if !exists && s.Err == nil {
		return lv, fmt.Errorf("logical volume %s is %w", name, model.ErrMissing)
	}
	return lv, s.Err
}

// reload keeps the last Report if lvm fails, so that volumes which are active can still be found.
func (s *session) reload(ctx context.Context) {
	err := s.tool.CheckDriver()
	var groups []lvm2.Group
	if err == nil {
		groups, err = s.tool.Report(ctx)
	}
	if ctx.Err() != nil {
		s.Err = ctx.Err()
		return
	}
	groups = slices.DeleteFunc(groups, func(g lvm2.Group) bool { return g.Name != s.Name })
	s.backend.edit(s.Name, func(r *Report) {
		switch {
		case err != nil:
			r.Err = err
		case len(groups) > 1:
			r.Err = fmt.Errorf("%d volume groups have the name %s", len(groups), s.Name)
		case len(groups) == 0:
			*r = Report{Checking: r.Checking}
		default:
			r.Group, r.Err = groups[0], nil
		}
	})
	s.Group = s.backend.Group(s.Name)
}

// Reload reads a group again.
func (b Client) Reload(ctx context.Context, group string) Group {
	_ = b.change(ctx, group, func(*session) error { return nil }) // The Report stays as it is.
	b.Measure(group)
	return b.Group(group)
}

// Measure asks the kernel how full a group's thin pools are.
func (b Client) Measure(group string) {
	fills := map[string]lvm2.Fill{}
	for _, thin := range b.Group(group).thin().thinPools() {
		if fill, err := b.kernel().Fill(group, thin.Name); err == nil {
			fills[thin.Name] = fill
		}
	}
	b.edit(group, func(r *Report) { r.Fills = fills })
}

// Join adds a blank disk to a group, or makes the group on it if it is the first.
func (b Client) Join(ctx context.Context, record ledger.Disk, path string, tags []string) error {
	return b.change(ctx, record.Owner.Group, func(s *session) error {
		switch {
		case slices.ContainsFunc(s.Disks, func(d lvm2.Disk) bool { return d.Path == path }):
			return nil
		case errors.Is(s.Err, model.ErrMissing) && !slices.ContainsFunc(s.Members, func(d ledger.Disk) bool { return d.Member.UUID != "" }):
			return s.tool.CreateGroup(ctx, s.Name, path, tags)
		case s.Frozen() != nil:
			return s.Frozen()
		}
		return s.tool.AddDisk(ctx, s.Name, path)
	})
}
