package inspect

import (
	"context"

	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model"
)

// Jobs lists the jobs that the nodes last reported. A node's ID narrows the list.
func Jobs(ctx context.Context, client *kube.Client, node string) (jobs []model.Job, _ error) {
	storages, err := client.NodeStorages.List(ctx)
	for _, storage := range storages {
		for _, j := range storage.Status.Jobs {
			if node == "" || node == storage.Name {
				jobs = append(jobs, model.Job{
					ID: j.ID, Kind: model.JobKind(j.Kind), Node: storage.Name, Subject: j.Subject, State: model.JobState(j.State), Reason: j.Reason,
					Started: j.Started.UTC(), DoneBytes: j.DoneBytes, TotalBytes: j.TotalBytes, BytesPerSecond: j.BytesPerSecond, Cancellable: j.Cancellable,
				})
			}
		}
	}
	return jobs, err
}
