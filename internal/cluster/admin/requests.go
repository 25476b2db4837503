package admin

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/uuid"
	"k8s.io/client-go/util/retry"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/cluster/inspect"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/nodecapacity"
)

// Drain asks a disk's agent to empty it, and waits until it can be pulled, or
// asks for its drain to be cancelled. It tells progress of each change in the
// disk's state. It withdraws the request at the end, unless that is a cancellation which was accepted.
func Drain(ctx context.Context, client *kube.Client, disk inspect.Disk, cancel bool, progress func(string)) error {
	return requestDrain(ctx, client, disk, cancel, true, progress)
}

// requestDrain is Drain, but unless toEnd it returns once the agent has accepted the request.
func requestDrain(ctx context.Context, client *kube.Client, disk inspect.Disk, cancel, toEnd bool, progress func(string)) (err error) {
	if disk.Silence != "" {
		return fmt.Errorf("node %q: %s", disk.Node, disk.Silence)
	}
	request := v1alpha1.DrainRequest{ID: string(uuid.NewUUID()), Disk: disk.ID, Cancel: cancel}
	defer func() {
		if cancel && err == nil {
			return
		}
		err = errors.Join(err, client.NodeStorages.Edit(context.WithoutCancel(ctx), disk.Node, func(object *v1alpha1.NodeStorage) {
			object.Spec.Drains = slices.DeleteFunc(object.Spec.Drains, func(r v1alpha1.DrainRequest) bool { return r.ID == request.ID })
		}))
	}()
	err = client.NodeStorages.Edit(ctx, disk.Node, func(object *v1alpha1.NodeStorage) {
		request.StorageUID = object.UID
		// Only one that has been answered is replaced, since another command may be waiting for that.
		object.Spec.Drains = append(slices.DeleteFunc(object.Spec.Drains, func(r v1alpha1.DrainRequest) bool {
			return r.Cancel && r.Disk == disk.ID && slices.Contains(object.Status.Drains, v1alpha1.DrainStatus{ID: r.ID})
		}), request)
	})
	if err != nil {
		return err
	}
	last := disk.Reason
	return follow(ctx, client, disk.Node, func(object *v1alpha1.NodeStorage) (bool, error) {
		if !toEnd && slices.Contains(object.Status.Drains, v1alpha1.DrainStatus{ID: request.ID}) {
			return true, nil
		}
		now, done, err := drainOutcome(object, request)
		if now.Reason != last && now.Reason != "" {
			last = now.Reason
			progress(last)
		}
		return done, err
	})
}

// drainOutcome returns the state of a request's disk, and whether there is no more to wait for.
func drainOutcome(object *v1alpha1.NodeStorage, request v1alpha1.DrainRequest) (now v1alpha1.DiskStatus, done bool, _ error) {
	if i := slices.IndexFunc(object.Status.Disks, func(d v1alpha1.DiskStatus) bool { return d.ID == request.Disk }); i >= 0 {
		now = object.Status.Disks[i]
	}
	i := slices.IndexFunc(object.Status.Drains, func(answer v1alpha1.DrainStatus) bool { return answer.ID == request.ID })
	switch state, silence := model.DiskState(now.State), nodecapacity.Silence(object); {
	case silence != "":
		return now, true, fmt.Errorf("node %q: %s; a drain that has begun resumes with it", object.Name, silence)
	case i < 0:
		return now, false, nil
	case object.Status.Drains[i].Refusal != "":
		return now, true, errors.New(object.Status.Drains[i].Refusal)
	case request.Cancel || state == model.DiskDrained || state == "": // A drained disk that is away is not listed.
		return now, true, nil
	case state == model.DiskHeld || state == model.DiskSetAside:
		return now, true, fmt.Errorf("the drain has stopped: %s", now.Reason)
	}
	return now, false, nil
}

// reportPoll is how often a node's report is read while something waits for it.
const reportPoll = 250 * time.Millisecond

// follow shows a node's report to look until that is done, and returns its last error.
func follow(ctx context.Context, client *kube.Client, node string, look func(*v1alpha1.NodeStorage) (done bool, _ error)) error {
	for async.Sleep(ctx, reportPoll) == nil {
		storage, err := client.NodeStorages.Get(ctx, node)
		if err != nil {
			return err
		}
		if done, err := look(storage); done {
			return err
		}
	}
	return ctx.Err()
}

// Wipe asks a disk's agent to zero it, and waits for the answer. It tells
// progress of each change in the disk's state. However it ends, it withdraws the
// request, so a wipe that has not begun by then never does.
func Wipe(ctx context.Context, client *kube.Client, disk inspect.Disk, progress func(string)) (err error) {
	if disk.Silence != "" {
		return fmt.Errorf("node %q: %s", disk.Node, disk.Silence)
	}
	id := string(uuid.NewUUID())
	defer func() {
		err = errors.Join(err, client.NodeStorages.Edit(context.WithoutCancel(ctx), disk.Node, func(storage *v1alpha1.NodeStorage) {
			storage.Spec.Wipes = slices.DeleteFunc(storage.Spec.Wipes, func(r v1alpha1.WipeRequest) bool { return r.ID == id })
		}))
	}()
	err = client.NodeStorages.Edit(ctx, disk.Node, func(storage *v1alpha1.NodeStorage) {
		storage.Spec.Wipes = append(storage.Spec.Wipes, v1alpha1.WipeRequest{ID: id, Disk: disk.ID, StorageUID: storage.UID})
	})
	if err != nil {
		return err
	}
	last := disk.Reason
	return follow(ctx, client, disk.Node, func(storage *v1alpha1.NodeStorage) (done bool, _ error) {
		for _, answer := range storage.Status.Wipes {
			if answer.ID == id && answer.State == v1alpha1.WipeDone {
				return true, nil
			} else if answer.ID == id && answer.State == v1alpha1.WipeFailed {
				return true, errors.New(answer.Message)
			}
		}
		if silence := nodecapacity.Silence(storage); silence != "" {
			return true, fmt.Errorf("node %q: %s; a wipe that has begun resumes with it", disk.Node, silence)
		}
		for _, d := range storage.Status.Disks {
			if d.ID == disk.ID && d.Reason != last {
				last = d.Reason
				progress(last)
			}
		}
		return false, nil
	})
}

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
	case found[0].Kind == model.JobMove:
		return cancelMoveJob(ctx, client, id)
	case found[0].Kind == model.JobDrain:
		return Drain(ctx, client, inspect.Disk{Node: found[0].Node, DiskStatus: v1alpha1.DiskStatus{ID: id}}, true, func(string) {})
	}
	return cancelCopy(ctx, client, found[0])
}

func cancelCopy(ctx context.Context, client *kube.Client, job model.Job) error {
	var asked *v1alpha1.Volume
	// The write conflicts with the agent's report of the copy's end, so only one of them happens.
	err := retry.RetryOnConflict(retry.DefaultRetry, func() error {
		volumes, err := client.Volumes.List(ctx) // One node may send what another is to have.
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
	return follow(ctx, client, asked.Spec.Node, func(node *v1alpha1.NodeStorage) (done bool, _ error) {
		switch v, err := client.Volumes.Find(ctx, asked.Name); {
		case err != nil || v == nil || v.UID != asked.UID:
			return true, err
		case v.Status.Phase == v1alpha1.VolumeReady:
			return true, fmt.Errorf("%w request: job %s has finished", model.ErrInvalid, job.ID)
		case v.Status.Phase != v1alpha1.VolumePending:
			return true, nil
		case nodecapacity.Silence(node) != "":
			return true, fmt.Errorf("node %q: %s; it cancels the job when it returns, unless that has finished", node.Name, nodecapacity.Silence(node))
		}
		return false, nil
	})
}
