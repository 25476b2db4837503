package nodesync

import (
	"context"
	"errors"

	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/nodecapacity"
)

var errInterrupted = errors.New("the node's berth agent was interrupted before it had made the copy")

// copyTask is this process's one try at a snapshot, clone or restore. A goroutine waits for its job,
// so no worker does. Only the worker that has the Volume's name calls its methods.
type copyTask struct {
	uid types.UID
	// stop ends the wait, and not the job. It is nil until the task has started.
	stop context.CancelFunc
	// err is the result, once done is closed.
	done chan struct{}
	err  error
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
	a.copies.LoadOrStore(v.Name, &copyTask{uid: v.UID, done: make(chan struct{})})
	setPhase(v, v1alpha1.VolumePending, "Copying", "")
}

// followCopy starts a copy that has been announced, or records how it has ended.
func (a *adapter) followCopy(ctx context.Context, v *v1alpha1.Volume) error {
	cause := errInterrupted
	if task := a.copyTask(v.Name); task != nil && !v.Spec.Cancelled {
		if a.copying(ctx, task, v) {
			return nil
		}
		if task.err != nil && !errors.Is(task.err, context.Canceled) {
			cause = task.err
		}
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

// copying starts the task if that is still to do, and says whether it is under way. Its end queues the Volume.
func (a *adapter) copying(ctx context.Context, task *copyTask, v *v1alpha1.Volume) bool {
	if demand := model.DemandOf(v); task.stop == nil {
		ctx, task.stop = context.WithCancel(ctx)
		a.tasks.Go(func() {
			_, task.err = a.core.Volumes.Create(ctx, demand)
			close(task.done)
			a.volumeWork.Add(demand.Name)
		})
	}
	select {
	case <-task.done:
		return false
	default:
		return true
	}
}

func (a *adapter) finished(name string) bool {
	found, _ := a.core.Volumes.Get(name) // One that is absent has no state.
	return found.State == model.VolumeReady
}

// dropCopy forgets a task. Unless its copy is finished, it cancels the job and frees the space.
func (a *adapter) dropCopy(ctx context.Context, name string) error {
	if task := a.copyTask(name); task != nil && task.stop != nil {
		task.stop()
		<-task.done // Otherwise it could start its job after the deletion.
	}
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
