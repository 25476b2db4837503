package admin

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/util/uuid"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/cluster/inspect"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/nodecapacity"
)

// Drain asks a disk's agent to empty it, and waits until it can be pulled, or
// asks for its drain to be cancelled. It tells progress of each change in the
// disk's state. It withdraws the request at the end, unless that is a cancellation which was accepted.
func Drain(ctx context.Context, client *kube.Client, disk inspect.Disk, cancel bool, progress func(string)) (err error) {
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
