package inspect

import (
	"context"
	"strings"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/jobs"
)

// Jobs lists the jobs that the nodes last reported. A node's ID narrows the list.
func Jobs(ctx context.Context, client *kube.Client, node string) (list []model.Job, _ error) {
	storages, err := client.NodeStorages.List(ctx)
	for _, storage := range storages {
		for _, j := range storage.Status.Jobs {
			if node == "" || node == storage.Name {
				list = append(list, model.Job{
					ID: j.ID, Kind: model.JobKind(j.Kind), Node: storage.Name, Subject: j.Subject, State: model.JobState(j.State), Reason: j.Reason,
					Started: j.Started.UTC(), DoneBytes: j.DoneBytes, TotalBytes: j.TotalBytes, BytesPerSecond: j.BytesPerSecond, Cancellable: j.Cancellable,
				})
			}
		}
	}
	return list, err
}

// MadeBy says whether a Volume is an unfinished copy whose job has that ID.
func MadeBy(v *v1alpha1.Volume, id string) bool {
	kind, _, _ := strings.Cut(id, "-")
	return v.Status.Phase == v1alpha1.VolumePending && jobs.ID(model.JobKind(kind), v.Name) == id
}
