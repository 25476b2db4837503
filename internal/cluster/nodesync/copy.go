package nodesync

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/cluster/inspect"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/nodecapacity"
)

var errInterrupted = errors.New("the node's berth agent was interrupted before it had made the copy")

// recordPatience is how long a cancellation that was made on the node waits for the API server.
const recordPatience = 10 * time.Second

// copyTask is this process's one try at a snapshot, clone or restore. A goroutine waits
// for its job, so no worker does. Only the worker that has the Volume's name starts or drops it.
type copyTask struct {
	uid types.UID
	// cancel is nil until the task has started.
	cancel context.CancelFunc
	// err is the result, once running is false again.
	running atomic.Bool
	err     error
}

func isCopy(v *v1alpha1.Volume) bool { return v.Spec.Source != "" || v.Spec.Snapshot != nil }

func (a *adapter) copyTask(name string) *copyTask {
	stored, _ := a.copies.Load(name)
	task, _ := stored.(*copyTask)
	return task
}

// announceCopy makes the status say that a copy has begun before it has. A later agent then refuses
// one that was interrupted, and never captures its source at another moment unless it is asked again.
func (a *adapter) announceCopy(v *v1alpha1.Volume) {
	a.copies.LoadOrStore(v.Name, &copyTask{uid: v.UID})
	setPhase(v, v1alpha1.VolumePending, "Copying", "")
}

// followCopy starts a copy that has been announced, or records how it has ended.
func (a *adapter) followCopy(ctx context.Context, v *v1alpha1.Volume) error {
	cause := errInterrupted
	if task := a.copyTask(v.Name); task != nil && task.cancel == nil {
		a.startCopy(ctx, task, v.DeepCopy())
		return nil
	} else if task != nil && task.err != nil && !errors.Is(task.err, context.Canceled) {
		cause = task.err
	}
	if !a.finished(v.Name) {
		cause = a.admission.refuse(v.UID, cause)
	}
	err := a.dropCopy(ctx, v.Name)
	switch {
	case err == nil && a.finished(v.Name):
		err = a.acceptCopy(ctx, v)
	case err == nil && v.Spec.Cancelled:
		setRefused(v, model.ErrCancelled)
	case err == nil:
		setRefused(v, cause)
	}
	if err != nil {
		setPhase(v, v1alpha1.VolumePending, "Failed", err.Error())
	}
	return err
}

func (a *adapter) startCopy(ctx context.Context, task *copyTask, v *v1alpha1.Volume) {
	waiting, cancel := context.WithCancel(ctx)
	task.cancel = cancel
	task.running.Store(true)
	a.tasks.Go(func() {
		defer cancel()
		if v.Spec.Snapshot != nil && v.Spec.Group != nil {
			task.err = a.takeTogether(waiting, v)
		} else {
			_, task.err = a.core.Backups.Create(waiting, model.DemandOf(v))
		}
		// The job outlasts a wait that is cancelled. Deletion ends it, which may take as long as a read of its source.
		if task.err != nil && ctx.Err() == nil && !a.finished(v.Name) {
			_ = a.core.Volumes.Delete(ctx, v.Name) // dropCopy repeats it, and reports a failure.
		}
		task.running.Store(false)
		a.volumeWork.Add(v.Name)
	})
}

// copying cancels the copy of a Volume, which may be nil, if that no longer wants it. It says
// whether the copy is still under way, in which case its end queues the name again.
func (a *adapter) copying(ctx context.Context, name string, v *v1alpha1.Volume) (bool, error) {
	switch task := a.copyTask(name); {
	case task == nil:
		return false, nil
	case v != nil && v.UID == task.uid && !v.Spec.Cancelled && !v.Spec.Erase && !v.Spec.Forgotten:
		return task.running.Load(), nil
	case task.running.Load():
		task.cancel()
		return true, nil
	}
	return false, a.dropCopy(ctx, name)
}

func (a *adapter) finished(name string) bool {
	found, _ := a.core.Volumes.Get(name) // One that is absent has no state.
	return found.State == model.VolumeReady
}

// dropCopy forgets a task that is not running, and frees its copy's space unless that is finished.
func (a *adapter) dropCopy(ctx context.Context, name string) error {
	if !a.finished(name) {
		if err := a.core.Volumes.Delete(ctx, name); err != nil {
			return err
		}
	}
	a.copies.Delete(name)
	return nil
}

// acceptCopy makes a finished copy ready, unless what has its name is not what the Volume asks for.
func (a *adapter) acceptCopy(ctx context.Context, v *v1alpha1.Volume) error {
	made, err := a.core.Volumes.Create(ctx, model.DemandOf(v))
	if errors.Is(err, model.ErrConflict) {
		setRefused(v, err)
		return nil
	}
	// Nothing else says which node has a snapshot whose Volume is lost, so the report comes first.
	if err == nil && made.IsSnapshot() && !nodecapacity.Counted(a.storage.Get(a.Agent.NodeID), v.Name) {
		err = a.publish(ctx, a.Agent.NodeID)
	}
	if err == nil {
		setReady(v, made)
	}
	return err
}

// awaitCancellation returns once a copy that was cancelled on the node is refused in its Volume, which outlasts this process.
func (a *adapter) awaitCancellation(ctx context.Context, id string) error {
	ctx, cancel := context.WithTimeout(ctx, recordPatience)
	defer cancel()
	for _, v := range a.volumes.List() {
		if !inspect.MadeBy(v, id) {
			continue
		}
		if _, err := a.volumes.Await(ctx, v.Name, func(now *v1alpha1.Volume) bool { return now == nil || !inspect.MadeBy(now, id) }); err != nil {
			return fmt.Errorf("job %s has ended, but the API server has not recorded why, so it starts again if this agent restarts first", id)
		}
	}
	return nil
}
