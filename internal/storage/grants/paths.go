package grants

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/disks"
	"berth.io/berth/internal/storage/guards"
)

// Paths guards the devices that pods and ResourceClaims are given by path, outside any Pool.
type Paths struct{ disks.Env }

// Guard keeps the numbers of devices that a holder is given by path, and so
// keeps Pools from their disks. It first calls check, which may refuse, and from
// then on no Pool can take one of them.
func (p *Paths) Guard(ctx context.Context, h guards.Holder, numbers []blockdev.Number, check func() error) error {
	if err := p.Disks.Rescan(); err != nil {
		return err
	}
	unlock, err := p.Disks.Lock(ctx, overlapping(p.Disks.Survey().Snapshot, numbers)...)
	if err != nil {
		return err
	}
	defer unlock()
	if err := check(); err != nil {
		return err
	}
	for _, number := range numbers {
		if err := p.Guards.Add(h, number, nil); err != nil {
			return err
		}
	}
	return p.Disks.Rescan()
}

// Reserve is Guard for the device of a pod's local PersistentVolume. It refuses one that
// a Pool selects, and one that shares any bytes with a disk or a volume in the ledger.
func (p *Paths) Reserve(ctx context.Context, pod types.UID, number blockdev.Number) error {
	return p.Guard(ctx, guards.PodDevices(pod), []blockdev.Number{number}, func() error {
		if p.Disks.OwnsDevice(number) {
			return errors.New("berth has that device, or a Pool selects it; see berth disks")
		}
		others, err := p.Inventory.Host().Overlapping(number)
		view := p.Disks.View()
		for _, d := range view.Snapshot.Disks {
			if slices.ContainsFunc(others, d.Has) && !disks.Unowned(view.State, d) {
				return fmt.Errorf("it shares its bytes with %s, which berth has; see berth disks", d.Path)
			}
		}
		return err
	})
}

// overlapping returns the disks that have those numbers, with those beneath and above them.
func overlapping(snapshot *inventory.Snapshot, numbers []blockdev.Number) (ids []model.DiskID) {
	for _, d := range snapshot.Disks {
		if !slices.ContainsFunc(numbers, d.Has) {
			continue
		}
		ids = append(append(ids, d.ID), d.Beneath...)
		for _, above := range snapshot.Disks {
			if slices.Contains(above.Beneath, d.ID) {
				ids = append(ids, above.ID)
			}
		}
	}
	slices.Sort(ids)
	return slices.Compact(ids)
}

// Adopt guards what a holder was given by path before this berth started,
// unless it has its guards already. After a boot a path may mean a disk of the
// ledger's, so such a disk is passed over unless the pod runs. An empty pod is any of the kubelet's.
func (p *Paths) Adopt(h guards.Holder, pod types.UID, numbers []blockdev.Number) error {
	if len(numbers) == 0 || pod != "" && p.Kubelet.Gone(string(pod)) {
		return nil
	}
	guards, err := p.Guards.List()
	if err != nil || slices.ContainsFunc(guards, h.Has) {
		return err
	}
	running := p.Kubelet.Running()
	runs, view := len(running[string(pod)]) > 0 || pod == "" && len(running) > 0, p.Disks.View()
	for _, number := range numbers {
		if runs || !slices.ContainsFunc(view.Snapshot.Disks, func(d inventory.Disk) bool { return d.Has(number) && !disks.Unowned(view.State, d) }) {
			err = errors.Join(err, p.Guards.Add(h, number, nil))
		}
	}
	return errors.Join(err, p.Disks.Rescan())
}
