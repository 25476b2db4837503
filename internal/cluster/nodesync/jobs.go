package nodesync

import (
	"context"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/model"
)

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
