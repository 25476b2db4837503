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
	"berth.io/berth/internal/model/nodecapacity"
)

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
