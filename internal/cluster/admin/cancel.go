package admin

import (
	"context"
	"fmt"
	"slices"

	"k8s.io/client-go/util/retry"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/cluster/inspect"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/nodecapacity"
)

// CancelJob returns once the job with that ID is cancelled. A node's ID narrows the search.
// It fails with model.ErrNotFound, or with model.ErrInvalid if the ID is ambiguous or the job must go on.
func CancelJob(ctx context.Context, client *kube.Client, node, id string) error {
	found, err := inspect.Jobs(ctx, client, node)
	switch found = slices.DeleteFunc(found, func(j model.Job) bool { return j.ID != id }); {
	case err != nil:
		return err
	case len(found) == 0:
		return fmt.Errorf("job %q is %w; it may have ended", id, model.ErrNotFound)
	case len(found) > 1:
		return fmt.Errorf("%w request: nodes %s and %s both have a job %s; give --node", model.ErrInvalid, found[0].Node, found[1].Node, id)
	case !found[0].Cancellable:
		return fmt.Errorf("%w request: job %s cannot be cancelled, since %s is not safe to use until it ends", model.ErrInvalid, id, found[0].Subject)
	case found[0].State == v1alpha1.JobUnknown:
		return fmt.Errorf("job %s is not cancelled: node %q: %s", id, found[0].Node, found[0].Reason)
	case found[0].Kind == model.JobDrain:
		return Drain(ctx, client, inspect.Disk{Node: found[0].Node, DiskStatus: v1alpha1.DiskStatus{ID: id}}, true, func(string) {})
	}
	return cancelCopy(ctx, client, found[0])
}

func cancelCopy(ctx context.Context, client *kube.Client, job model.Job) error {
	var asked *v1alpha1.Volume
	// The write conflicts with the agent's report of the copy's end, so only one of them happens.
	err := retry.RetryOnConflict(retry.DefaultRetry, func() error {
		volumes, err := client.Volumes.Where(v1alpha1.VolumeNodeField, job.Node).List(ctx)
		i := slices.IndexFunc(volumes, func(v *v1alpha1.Volume) bool { return inspect.MadeBy(v, job.ID) })
		if err == nil && i < 0 {
			err = fmt.Errorf("job %q is %w; it has ended", job.ID, model.ErrNotFound)
		} else if err == nil {
			volumes[i].Spec.Cancelled = true
			asked, err = client.Volumes.Update(ctx, volumes[i])
		}
		return err
	})
	if err != nil {
		return err
	}
	return follow(ctx, client, job.Node, func(node *v1alpha1.NodeStorage) (done bool, _ error) {
		switch v, err := client.Volumes.Find(ctx, asked.Name); {
		case err != nil || v == nil || v.UID != asked.UID:
			return true, err
		case v.Status.Phase == v1alpha1.VolumeReady:
			return true, fmt.Errorf("%w request: job %s has finished", model.ErrInvalid, job.ID)
		case v.Status.Phase != v1alpha1.VolumePending:
			return true, nil
		case nodecapacity.Silence(node) != "":
			return true, fmt.Errorf("node %q: %s; it cancels the job when it returns, unless that has finished", job.Node, nodecapacity.Silence(node))
		}
		return false, nil
	})
}
