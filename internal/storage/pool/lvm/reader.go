package lvm

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/disks"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
)

// reader implements pool.Reader. Its backend has the reports and the ledger of one moment.
type reader struct {
	pool.Base
	backend Backend
}

// Look implements pool.Backend.
func (b Backend) Look(view *disks.View) pool.Reader {
	v := b.at(view)
	view.Groups = members{Backend: v.backend}
	return v
}

func (b Backend) at(view *disks.View) reader {
	b.Reports, b.Changed, b.Find = b.Reports.Copy(func() {}), nil, view.Finder().Find
	b.State = func() ledger.State { return view.State }
	b.Failing = func(id model.DiskID) bool { return view.Failing(id) != "" }
	return reader{pool.Base{View: view, Locator: b}, b}
}

func (v reader) group(name string) Group { return v.backend.Group(name) }

// groupOf returns the name of the volume group that takes a Pool's new volumes, or "".
func (v reader) groupOf(p v1alpha1.Pool) string {
	for _, name := range v.State.Groups() {
		first := v.State.Members(name)[0]
		if borrowed := p.Spec.LVM.VolumeGroup; borrowed == name || borrowed == "" && first.Pool == p.Name && !first.Member.Borrowed {
			return name
		}
	}
	return ""
}

func (v reader) Capacity(p v1alpha1.Pool) placement.Pool {
	name, err := v.groupOf(p), v.backend.kernel().CheckDriver()
	if v.Preview && err == nil {
		v, name = v.foresee(p, name)
	}
	capacity := placement.Pool{Name: p.Name, Kind: placement.LVM}
	switch {
	case err != nil:
		capacity.Problem = err.Error()
	case name != "":
		capacity = v.group(name).Capacity(p)
	case p.Spec.Disks != nil:
		capacity.Problem = v.WhyEmpty(p.Name)
	default:
		capacity.Problem = v.whyNotBorrowed(p)
	}
	return capacity
}

// whyNotBorrowed says what keeps a Pool from the existing group that it names.
func (v reader) whyNotBorrowed(p v1alpha1.Pool) string {
	for _, d := range v.Snapshot.Disks {
		if v.Sharing.Borrowable[d.ID] == p.Name && !v.Cleared(d.ID) {
			_, reason := v.Sharing.Describe(d.ID)
			return fmt.Sprintf("its volume group is on %s: %s", d.Path, reason)
		}
	}
	return fmt.Sprintf("no disk of this node has just one volume group named %q", p.Spec.LVM.VolumeGroup)
}

// foresee returns the reader in which a Pool's group, which it names, has taken its blank disks.
func (v reader) foresee(p v1alpha1.Pool, name string) (reader, string) {
	view := *v.View
	view.State.Disks = maps.Clone(v.State.Disks)
	next := v.backend.at(&view)
	for _, d := range v.recruits(p) {
		if name = cmp.Or(name, newGroupName(p.Name)); next.group(name).checkRecruit(d) != nil {
			continue
		}
		next.backend.Reports.Foresee(view.State, ledger.Disk{ID: d.ID, Pool: p.Name, SizeBytes: d.SizeBytes, Owner: model.Owner{Group: name}}, d.SectorBytes)
	}
	return next, name
}

// Constrain ties a copy to the thin pool whose blocks it is to share, or returns a *placement.Misfit.
func (v reader) Constrain(d placement.Demand) (placement.Demand, error) {
	p, source := v.Pool(d.Pool), v.State.Volumes.Get(d.Source)
	if p == nil || p.Spec.LVM == nil || p.Spec.LVM.Thin == nil || !source.LVM.Thin {
		return d, nil
	}
	g := v.group(v.groupOf(*p))
	d.On = g.Beside(source)
	capacity := placement.Node{ID: v.NodeID, Pools: []placement.Pool{g.CapacityBeside(source, *p)}}
	_, err := placement.Fit(capacity, placement.Request{Claims: []placement.Demand{d}})
	return d, err
}

func (v reader) Place(record *ledger.Volume, planned placement.Volume) ([]model.DiskID, error) {
	p := v.Pool(planned.Pool)
	g, l := v.group(v.groupOf(*p)), shape(*p.Spec.LVM)
	l.Group, l.Name, l.UnitBytes, l.Promise = g.Name, uniqueName(record.Handle(), 40), g.layout(l).UnitBytes, ledger.NewPromise(planned.Parts)
	record.LVM, record.Spread = l, planned.Spread
	if id := model.DiskID(planned.Parts[0].Disk); len(planned.Parts) == 1 && g.State.Disks[id].ID == id {
		record.Disk = id
	}
	return nil, cmp.Or(v.checkSectors(*record, planned), checkExtents(v.View, *record))
}

func (v reader) Grow(record ledger.Volume, d placement.Demand) (ledger.Volume, error) {
	p := v.Pool(record.Pool)
	if p == nil || p.Spec.LVM == nil {
		return record, fmt.Errorf("there is no lvm pool %q", record.Pool)
	}
	if record.GrowBytes != 0 {
		return record, fmt.Errorf("it is still growing to %d bytes", record.GrowBytes)
	}
	if l := shape(*p.Spec.LVM); l.Thin != record.LVM.Thin || l.Stripes != record.LVM.Stripes || l.Span != record.LVM.Span {
		return record, fmt.Errorf("pool %q has another layout than when the volume was made", p.Name)
	}
	g := v.group(record.LVM.Group)
	capacity := g.CapacityBeside(record, *p)
	plan, err := placement.Fit(placement.Node{Pools: []placement.Pool{capacity}}, placement.Request{Claims: []placement.Demand{g.Growth(record, capacity, d)}})
	if err != nil {
		return record, err
	}
	record.GrowBytes, record.LVM.Promise = record.SizeBytes+plan.Volumes[0].SizeBytes, ledger.NewPromise(plan.Volumes[0].Parts)
	return record, checkExtents(v.View, record)
}

func (v reader) FitGrowth(capacity placement.Node, record ledger.Volume, d placement.Demand) (placement.Node, error) {
	if _, err := v.Locate(record); err != nil {
		return capacity, fmt.Errorf("its volume cannot grow: %w", err)
	}
	record.SizeBytes, record.GrowBytes = record.PromisedBytes(), 0
	if _, err := v.Grow(record, d); err != nil {
		return capacity, err
	}
	left, _ := capacity.Pool(record.Pool)
	plan, err := placement.Fit(capacity, placement.Request{Claims: []placement.Demand{v.group(record.LVM.Group).Growth(record, left, d)}})
	if err != nil {
		return capacity, err
	}
	return plan.Left, nil
}

func (v reader) Disks(record ledger.Volume) []model.DiskID {
	if ids := v.group(record.LVM.Group).Beneath(record.LVM.Name); len(ids) > 0 {
		return ids
	}
	return v.Base.Disks(record)
}

func (v reader) Check(record ledger.Volume) []error {
	problems, lv := []error{v.Risk(record)}, v.group(record.LVM.Group).Volumes[record.LVM.Name]
	if lv.SizeBytes < record.SizeBytes {
		problems = append(problems, fmt.Errorf("its logical volume has only %d bytes", lv.SizeBytes))
	}
	if slices.ContainsFunc(volumeTags(record), func(tag string) bool { return !has(lv, tag) }) {
		problems = append(problems, errors.New("its tags disagree with the ledger"))
	}
	return problems
}

func (v reader) Findings() (found model.Findings) {
	for _, name := range v.State.Groups() {
		g := v.group(name)
		g.State.Volumes = g.State.Volumes.Clone() // Discover changes them.
		_, strays := g.Discover()
		found.Add("volume group "+name, append(strays, g.Frozen())...)
	}
	return found
}

// Risk says why writes to a thin volume fail, or soon may.
func (v reader) Risk(record ledger.Volume) error {
	if !record.LVM.Thin {
		return nil
	}
	limit := 100
	if p := v.Pool(record.Pool); p != nil && p.Spec.LVM != nil && p.Spec.LVM.Thin != nil {
		limit = p.Spec.LVM.Thin.FillLimit
	}
	g := v.group(record.LVM.Group)
	if thin := g.Volumes[record.LVM.Name].ThinPool; thin != "" {
		return g.thin().risk(g.Volumes[thin], limit)
	}
	return nil
}

// Risks has one Risk for each Pool, however many of its thin pools are filling.
func (v reader) Risks() (risks []model.Risk) {
	for _, record := range v.State.SortedVolumes() {
		err := v.Risk(record)
		if err == nil {
			continue
		}
		i := slices.IndexFunc(risks, func(r model.Risk) bool { return r.Pool == record.Pool })
		if i < 0 {
			i, risks = len(risks), append(risks, model.Risk{Cause: model.CauseThinPoolFilling, Pool: record.Pool, Message: fmt.Sprintf("in pool %q", record.Pool)})
		}
		if record.SnapshotAt == 0 {
			risks[i].Volumes = append(risks[i].Volumes, record.Name)
		}
		if !strings.Contains(risks[i].Message, err.Error()) {
			risks[i].Message += ", " + err.Error()
		}
	}
	return risks
}
