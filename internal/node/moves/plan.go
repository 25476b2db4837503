package moves

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/node/control"
	"berth.io/berth/internal/storage/disks"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/report"
)

// namedPods is how many pods one message names.
const namedPods = 4

func badInput(format string, args ...any) error { return control.BadInput(fmt.Errorf(format, args...)) }

// plan is what would move to a pool. Making one changes nothing.
type plan struct {
	pool    string
	volumes []model.Volume
	demands []placement.Demand
	notes   []string
}

// resolve returns the volume that a request names.
func resolve(view *report.View, request control.MoveRequest) (ledger.Volume, error) {
	if request.Claim == "" {
		v, exists := view.State.Volumes.Lookup(request.Volume)
		if !exists {
			return v, badInput("there is no volume %q; berth volumes lists them", request.Volume)
		} else if v.Name != v.Handle() {
			return v, badInput("%s is a copy that a move has made of volume %s; see berth volume keep and berth volume discard", v.Name, v.Of)
		}
		return v, nil
	}
	var names []string
	for _, v := range view.State.SortedVolumes() {
		if v.ClaimNamespace == request.Namespace && v.ClaimName == request.Claim && v.SnapshotAt == 0 && v.Name == v.Handle() && v.Phase == ledger.Ready {
			names = append(names, v.Name)
		}
	}
	switch len(names) {
	case 0:
		return ledger.Volume{}, badInput("claim %s/%s does not exist, or has no volume yet; berth volumes lists them", request.Namespace, request.Claim)
	case 1:
		return view.State.Volumes.Get(names[0]), nil
	}
	return ledger.Volume{}, badInput("several volumes are recorded for claim %s/%s; name one: volume/%s", request.Namespace, request.Claim, strings.Join(names, " or volume/"))
}

// checkMovable says why a volume cannot begin to move.
func checkMovable(view *report.View, record ledger.Volume) error {
	for other := range view.State.Volumes.All() {
		switch {
		case other.Of != record.Name:
		case other.Kept != "":
			return fmt.Errorf("it has moved to pool %q, and %w", record.Pool, errKept(other.Model("")))
		default:
			return fmt.Errorf("a move has its copy %s in pool %q; if that move is over, run berth volume discard %[1]s", other.Name, other.Pool)
		}
	}
	switch {
	case record.Model("").Temporary():
		return errors.New("a backup or an export is reading it; try again once berth jobs no longer lists that")
	case record.Role != "":
		return fmt.Errorf("a move has left it %s; see berth volume keep %s", record.Role, record.Name)
	case record.Phase != ledger.Ready:
		return fmt.Errorf("it is %s", record.Phase)
	case record.Rollback.To != "":
		return errors.New("it is being rolled back")
	case record.GrowBytes != 0:
		return errors.New("it is growing")
	}
	_, err := view.Of(record).Locate(record)
	return err
}

func checkPool(view *report.View, name string) error {
	if view.Pool(name) != nil {
		return nil
	}
	var names []string
	for _, p := range view.Pools() {
		names = append(names, p.Name)
	}
	return badInput("there is no pool %q (the pools are: %s)", name, strings.Join(names, ", "))
}

// with returns the plan with more volumes, if they all fit.
func (p plan) with(capacity placement.Node, records ...ledger.Volume) (plan, error) {
	target, _ := capacity.Pool(p.pool)
	p.volumes, p.demands = slices.Clone(p.volumes), slices.Clone(p.demands)
	for _, record := range records {
		v := record.Model("")
		if v.IsSnapshot() && target.Kind == placement.Whole {
			return p, fmt.Errorf("pool %q gives whole disks, which hold no snapshots", p.pool)
		}
		demand := v.Destination(newTransfer(), p.pool)
		demand.Spread = record.Spread
		p.volumes, p.demands = append(p.volumes, v), append(p.demands, demand)
	}
	_, err := placement.Fit(capacity, placement.Request{Claims: p.demands})
	return p, err
}

// planMove plans for a volume, and for those of its snapshots in the same pool that fit.
func planMove(view *report.View, record ledger.Volume, pool string) (plan, error) {
	subject, capacity := subjectOf(record.Model("")), view.Capacity()
	if pool == "" {
		return plan{}, badInput("give --pool: %s is in pool %q, and one machine has no other node to move it to", subject, record.Pool)
	}
	if err := checkMovable(view, record); err != nil {
		return plan{}, fmt.Errorf("%s cannot move: %w", subject, err)
	}
	if pool == record.Pool {
		return plan{}, badInput("%s is in pool %q already; berth disk drain moves volumes to other disks of a pool", subject, pool)
	}
	if err := checkPool(view, pool); err != nil {
		return plan{}, err
	}
	p, err := plan{pool: pool}.with(capacity, record)
	if err != nil {
		return p, fmt.Errorf("%s cannot move: %w", subject, err)
	}
	for _, snapshot := range snapshotsIn(view, record.Name, record.Pool) {
		more, err := p.with(capacity, snapshot)
		if err = cmp.Or(checkMovable(view, snapshot), err); err != nil {
			p.notes = append(p.notes, fmt.Sprintf("%s stays in pool %q: %v", subjectOf(snapshot.Model("")), snapshot.Pool, err))
		} else {
			p = more
		}
	}
	if from, _ := capacity.Pool(record.Pool); from.Kind != placement.Whole && view.Pool(pool).Spec.Whole != nil {
		p.notes = append(p.notes, fmt.Sprintf("%s gets all of a disk, and can then neither grow nor move to anything smaller", subject))
	}
	return p, nil
}

func snapshotsIn(view *report.View, of, pool string) []ledger.Volume {
	return slices.DeleteFunc(view.State.SortedVolumes(), func(v ledger.Volume) bool {
		return v.SnapshotAt == 0 || v.Source != of || v.Pool != pool || v.Of != "" || v.Phase == ledger.Deleting || v.Model("").Temporary()
	})
}

// planDrain plans for all of those volumes of a disk, or fails. It chooses the pool if the drain names none.
func planDrain(view *report.View, d disks.Drain, records []ledger.Volume) (plan, error) {
	capacity := view.Capacity()
	for _, record := range records {
		if err := checkMovable(view, record); err != nil {
			return plan{}, fmt.Errorf("%s cannot move: %w", subjectOf(record.Model("")), err)
		}
	}
	if !d.Files {
		d.To = cmp.Or(d.To, view.State.Disks[d.ID].Pool)
	}
	fit := func(pool string) (plan, error) {
		if liesOn(view, capacity, pool, d.ID) {
			return plan{}, fmt.Errorf("pool %q is on that disk too", pool)
		}
		return plan{pool: pool}.with(capacity, records...)
	}
	switch {
	case len(records) == 0:
		return plan{pool: d.To}, nil
	case d.To != "":
		return fit(d.To)
	}
	var plans []plan
	var fitting, reasons []string
	for _, pool := range capacity.Pools {
		if p, err := fit(pool.Name); err == nil {
			plans, fitting = append(plans, p), append(fitting, pool.Name)
		} else if !liesOn(view, capacity, pool.Name, d.ID) {
			reasons = append(reasons, "; "+err.Error())
		}
	}
	switch len(plans) {
	case 0:
		return plan{}, fmt.Errorf("no other pool has room for its %s%s", units.Count(len(records), "volume"), strings.Join(reasons, ""))
	case 1:
		return plans[0], nil
	}
	return plan{}, badInput("its volumes fit several pools, so give --pool: %s", strings.Join(fitting, ", "))
}

// liesOn says whether a pool could put a new volume on a part of the disk.
func liesOn(view *report.View, capacity placement.Node, pool string, id model.DiskID) bool {
	own, _ := capacity.Pool(pool)
	return slices.Contains(view.PoolsOn(id), pool) || slices.ContainsFunc(own.Disks, func(free placement.Disk) bool {
		d, _ := view.Snapshot.Find(model.DiskID(free.ID))
		return slices.Contains(d.Beneath, id)
	})
}

func (p plan) describe(i int, verb string) string {
	v := p.volumes[i]
	return fmt.Sprintf("%s (%s) %s from pool %s to pool %s", subjectOf(v), units.Bytes(v.SizeBytes), verb, v.Pool, p.pool)
}

// Preview answers a dry run from a view that has been probed. Pods may be nil.
func Preview(view *report.View, pods Pods, request control.MoveRequest, tell func(control.MoveEvent)) error {
	record, err := resolve(view, request)
	if err != nil {
		return err
	}
	p, err := planMove(view, record, request.Pool)
	if err != nil {
		return err
	}
	for i := range p.volumes {
		tell(control.MoveEvent{Outcome: p.describe(i, "would move")})
	}
	users := (&gate{pods: pods, volume: p.volumes[0]}).users()
	if users.Obstacle != "" {
		p.notes = append(p.notes, "the move would wait: "+users.Obstacle)
	} else if len(users.Names) > 0 {
		tell(control.MoveEvent{Outcome: fmt.Sprintf("pod %s would be stopped for the last changes, and started again", units.List(users.Names, namedPods))})
	}
	for _, note := range p.notes {
		tell(control.MoveEvent{Note: note})
	}
	return nil
}
