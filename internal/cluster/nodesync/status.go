package nodesync

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/host/machine"
	"berth.io/berth/internal/model"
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
	var fresh v1alpha1.NodeStorageStatus
	nodecapacity.Publish(&fresh, view.Capacity(), view.VolumeNames())
	for _, d := range slices.Concat(view.Known(), view.Unselected()) {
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
		status.Findings, status.AgentKey, status.Backups = a.findings, a.core.Backups.Key(), a.core.Backups.Reports()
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

const (
	// jobsPoll is how often the agent looks for jobs that have begun or ended.
	jobsPoll = 2 * time.Second
	// progressPeriod is the least time between two writes that only report progress. Each wakes every scheduler.
	progressPeriod = 5 * time.Second
)

// watchJobs keeps the status up to date for as long as there are jobs, or it lists any.
func (a *adapter) watchJobs(ctx context.Context) {
	for async.Sleep(ctx, jobsPoll) == nil {
		if seen := a.storage.Get(a.Agent.NodeID); len(a.core.Jobs.List()) > 0 || seen != nil && len(seen.Status.Jobs) > 0 {
			a.statusWork.Add(a.Agent.NodeID)
		}
	}
}

// jobsReport is when the status was last given the node's jobs.
type jobsReport struct{ at time.Time }

// update puts the jobs in a status, unless only their progress differs and that was reported lately.
func (r *jobsReport) update(status *v1alpha1.NodeStorageStatus, jobs []model.Job, now time.Time) {
	same := func(old v1alpha1.JobStatus, j model.Job) bool { return old.ID == j.ID && old.State == string(j.State) }
	if now.Sub(r.at) < progressPeriod && slices.EqualFunc(status.Jobs, jobs, same) {
		return
	}
	r.at, status.Jobs = now, nil
	for _, j := range jobs {
		status.Jobs = append(status.Jobs, v1alpha1.JobStatus{
			ID: j.ID, Kind: string(j.Kind), Subject: j.Subject, State: string(j.State), Reason: j.Reason, Started: metav1.NewTime(j.Started).Rfc3339Copy(),
			DoneBytes: j.DoneBytes, TotalBytes: j.TotalBytes, BytesPerSecond: j.BytesPerSecond, Cancellable: j.Cancellable,
		})
	}
}

const (
	// recheckDelay is how long a finding must last to be reported, since a change that is under way shows as one.
	recheckDelay = time.Second
	// mostFindings keeps a NodeStorage small.
	mostFindings = 50
)

// watchFindings reports what berth check finds on the node: at every heartbeat,
// and after each change for as long as it finds anything.
func (a *adapter) watchFindings(ctx context.Context) {
	var last sets.Set[string]
	for async.Sleep(ctx, recheckDelay) == nil {
		changed := a.core.Changed()
		found, err := a.core.View().Check(ctx)
		if err != nil {
			continue
		}
		var lasting []v1alpha1.Finding
		subjects := sets.New[string]()
		for _, f := range found {
			if subjects.Insert(f.Subject); last.Has(f.Subject) {
				lasting = append(lasting, v1alpha1.Finding(f))
			}
		}
		a.setFindings(lasting[:min(len(lasting), mostFindings)])
		if last = subjects; len(lasting) < len(found) {
			continue
		}
		if len(found) == 0 {
			changed = nil
		}
		select {
		case <-changed:
		case <-time.After(a.Silence / beatsPerSilence):
		case <-ctx.Done():
		}
	}
}

func (a *adapter) setFindings(findings []v1alpha1.Finding) {
	a.publishing.Lock()
	defer a.publishing.Unlock()
	if !slices.Equal(a.findings, findings) {
		a.findings = findings
		a.statusWork.Add(a.Agent.NodeID)
	}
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
