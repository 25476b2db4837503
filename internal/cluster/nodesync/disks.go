package nodesync

import (
	"context"
	"fmt"
	"reflect"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/report"
)

// reprobePeriod is how long the description of a disk that no Pool selects is trusted.
const reprobePeriod = 10 * time.Minute

// unselected remembers the disks that no Pool selects. They are others', so they
// are not opened each time that a volume comes or goes.
type unselected struct {
	disks     []inventory.Disk
	described []model.Disk
	at        time.Time
}

func (u *unselected) describe(ctx context.Context, view *report.View) ([]model.Disk, error) {
	disks := view.Unselected()
	if len(disks) == 0 {
		return nil, nil
	}
	if !reflect.DeepEqual(disks, u.disks) || time.Since(u.at) > reprobePeriod {
		var paths []string
		for _, d := range disks {
			paths = append(paths, d.Path)
		}
		described, err := view.Disks(ctx, paths...)
		if err != nil {
			return nil, err
		}
		*u = unselected{disks, described, time.Now()}
	}
	return u.described, nil
}

// withhold keeps the node's Pools to the disks that no other node selects, and
// its other doors from those that ResourceClaims have been allocated.
func (a *adapter) withhold(spec v1alpha1.NodeStorageSpec) {
	reasons := map[model.DiskID]string{}
	for _, d := range spec.Contested {
		reasons[model.DiskID(d.Disk)] = fmt.Sprintf("a Pool selects it on node %s too", d.Node)
	}
	cleared := sets.New[model.DiskID]()
	for _, id := range spec.Cleared {
		cleared.Insert(model.DiskID(id))
	}
	a.core.Disks.Arbitrate(cleared, reasons)
	a.core.Disks.SetAllocated(spec.Allocated)
}

func diskStatus(d model.Disk, worldwide bool) v1alpha1.DiskStatus {
	return v1alpha1.DiskStatus{
		ID: string(d.ID), Worldwide: worldwide, Path: d.Path, SizeBytes: d.SizeBytes, State: string(d.State), Reason: d.Reason, Pool: d.Pool,
		Type: d.Type, Model: d.Model, Serial: d.Serial, Door: d.Owner.Door, Volume: d.Owner.Volume, HolderUID: d.Owner.UID, Failing: d.Failing != "",
	}
}
