package nodesync

import (
	"bytes"
	"context"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/host/machine"
	"berth.io/berth/internal/model/nodecapacity"
)

// statusDelay merges a burst of changes into one write. Readers subtract what
// is not counted yet, so the delay overfills nothing.
const statusDelay = 500 * time.Millisecond

// publish brings the node's space, disks and jobs in its NodeStorage up to date.
func (a *adapter) publish(ctx context.Context, id string) error {
	a.publishing.Lock()
	defer a.publishing.Unlock()
	view := a.core.View()
	a.followMoves(view)
	a.followRecords(view)
	unselected, err := a.unselected.describe(ctx, view)
	if err != nil {
		return err
	}
	var fresh v1alpha1.NodeStorageStatus
	nodecapacity.Publish(&fresh, view.Capacity(), view.VolumeNames())
	for _, d := range slices.Concat(view.Known(), unselected) {
		fresh.Disks = append(fresh.Disks, diskStatus(d, view.Worldwide(d.ID)))
	}
	fresh.Orphans = a.orphans(view)
	a.report.observe(a.storage.Get(id))
	return a.report.write(ctx, func(object *v1alpha1.NodeStorage) {
		status := &object.Status
		if !bytes.Equal(status.Counted, fresh.Counted) || !slices.EqualFunc(status.Pools, fresh.Pools, alike) {
			status.Pools, status.Counted, status.Summary = fresh.Pools, fresh.Counted, fresh.Summary
		}
		status.Disks, status.Orphans, status.BootID, status.PoolsDigest = fresh.Disks, fresh.Orphans, machine.BootID(), a.poolsDigest
		status.Findings = a.findings
		a.jobs.update(status, a.core.Jobs.List(), time.Now())
		nodecapacity.SetReady(status, metav1.ConditionTrue, "Running", "")
	})
}

// alike overlooks the drift of a filesystem that others write to, up to a
// hundredth of its space, so that an idle node writes nothing.
func alike(published, now v1alpha1.PoolRoom) bool {
	near := func(a, b int64) bool { return max(a, b)-min(a, b) <= min(a, b)/100 }
	if near(published.FilesystemBytes, now.FilesystemBytes) {
		drift := now.FilesystemBytes - published.FilesystemBytes
		if now.FilesystemBytes = published.FilesystemBytes; now.CapacityBytes-published.CapacityBytes == drift {
			now.CapacityBytes = published.CapacityBytes
		}
	}
	return equality.Semantic.DeepEqual(published, now)
}
