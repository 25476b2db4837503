package nodesync

import (
	"slices"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/storage/report"
)

// locate records the disks of a ready volume, and says whether they have changed.
// If none is known, the last ones stay: they are what berth forget disk goes by.
func locate(status *v1alpha1.VolumeStatus, disks []string) bool {
	if status.Phase != v1alpha1.VolumeReady || len(disks) == 0 {
		return false
	}
	only := ""
	if len(disks) == 1 {
		only, disks = disks[0], nil
	}
	changed := status.Disk != only || !slices.Equal(status.Disks, disks)
	status.Disk, status.Disks = only, disks
	return changed
}

// followMoves queues the Volumes that a drain, or a thin pool's growth, has put on other disks.
func (a *adapter) followMoves(view *report.View) {
	for _, v := range a.volumes.List() {
		if status := v.Status; locate(&status, view.DisksOf(v.Name)) {
			a.volumeWork.Add(v.Name)
		}
	}
}
