package nodesync

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/volumes"
)

// keepPatience is how long a rollback keeps pods from their volume while its snapshot has no VolumeSnapshot.
const keepPatience = 2 * time.Minute

// rollbackTask is this process's one try at a rollback. Only the worker that has the Volume's name starts or drops it.
type rollbackTask struct {
	id string
	// cancel is nil until the task has started.
	cancel context.CancelFunc
	reason atomic.Value
	// err is the result, once running is false again.
	running atomic.Bool
	err     error
}

// rollBack takes a Volume's rollback one step on. The status says that one has begun before it has, so a
// later agent never begins it again: that finishes one which its ledger has, and reports any other as failed.
func (a *adapter) rollBack(ctx context.Context, v *v1alpha1.Volume) {
	wanted, condition := v.Spec.Rollback, model.RollbackCondition(v)
	ended := wanted == nil || condition.Status == metav1.ConditionTrue || condition.Status == metav1.ConditionFalse
	stored, _ := a.rollbacks.Load(v.Name)
	task, _ := stored.(*rollbackTask)
	if task != nil && (ended || task.id != wanted.ID) {
		if task.running.Load() {
			task.cancel()
			return
		}
		a.rollbacks.Delete(v.Name)
		task = nil
	}
	if ended {
		return
	}
	// In this order, a task that has ended has left its mark in the record.
	running := task != nil && task.running.Load()
	switch found, absent := a.core.Volumes.Get(v.Name); {
	case absent == nil && found.RollbackID == wanted.ID && found.RollingBackTo == "":
		setRollback(v, metav1.ConditionTrue, v1alpha1.RollbackDone, "")
	case absent == nil && found.RollbackID == wanted.ID:
		if setRollback(v, metav1.ConditionUnknown, v1alpha1.RollbackWriting, ""); !running {
			a.startRollback(ctx, v, false)
		}
	case running:
		setRollback(v, metav1.ConditionUnknown, task.reason.Load().(string), "")
	case wanted.VolumeUID != v.UID || wanted.Epoch != v.Spec.Epoch:
		setRollback(v, metav1.ConditionFalse, v1alpha1.RollbackFailed, "it was asked of another Volume object, or before the volume moved")
	case condition.Status == "":
		a.rollbacks.LoadOrStore(v.Name, &rollbackTask{id: wanted.ID})
		setRollback(v, metav1.ConditionUnknown, v1alpha1.RollbackAccepted, "")
	case task != nil && task.cancel == nil && v.Spec.Move != "":
		setRollback(v, metav1.ConditionFalse, v1alpha1.RollbackFailed, "the volume is moving")
	case task != nil && task.cancel == nil:
		a.startRollback(ctx, v, true)
	case task != nil && task.err != nil && !errors.Is(task.err, context.Canceled):
		setRollback(v, metav1.ConditionFalse, v1alpha1.RollbackFailed, task.err.Error())
	case absent == nil && ctx.Err() == nil: // A volume that is away may come back half written.
		setRollback(v, metav1.ConditionFalse, v1alpha1.RollbackFailed, "the node's berth agent was interrupted before it had written anything")
	}
}

func setRollback(v *v1alpha1.Volume, status metav1.ConditionStatus, reason, message string) {
	if v.Status.RollbackID != v.Spec.Rollback.ID {
		meta.RemoveStatusCondition(&v.Status.Conditions, v1alpha1.ConditionRolledBack) // Its time is the last one's.
	}
	v.Status.RollbackID = v.Spec.Rollback.ID
	meta.SetStatusCondition(&v.Status.Conditions, metav1.Condition{Type: v1alpha1.ConditionRolledBack, Status: status, Reason: reason, Message: message})
}

// startRollback has a goroutine wait for a rollback's end, and if need be begin it.
func (a *adapter) startRollback(ctx context.Context, v *v1alpha1.Volume, begin bool) {
	r, task := model.RollbackOf(v), &rollbackTask{id: v.Spec.Rollback.ID}
	reach := func(reason string) {
		task.reason.Store(reason)
		a.volumeWork.Add(r.Volume)
	}
	steps := volumes.RollbackSteps{
		Patience: model.RollbackPatience + time.Duration(v.Spec.Rollback.GraceSeconds)*time.Second,
		Stop:     func() { reach(v1alpha1.RollbackStoppingPods) },
		Stopped:  func() { reach(v1alpha1.RollbackSnapshotting) },
		Kept: func(ctx context.Context, _ model.Volume) error {
			reach(v1alpha1.RollbackKeeping)
			return a.awaitKept(ctx, r)
		},
	}
	ctx, task.cancel = context.WithCancel(ctx)
	task.reason.Store(v1alpha1.RollbackAccepted)
	task.running.Store(true)
	a.rollbacks.Store(r.Volume, task)
	a.tasks.Go(func() {
		defer task.cancel()
		if begin {
			task.err = a.core.Volumes.BeginRollback(ctx, r, steps)
		}
		if task.err == nil {
			reach(v1alpha1.RollbackWriting)
			task.err = a.core.Volumes.AwaitRollback(ctx, r.Volume, r.ID)
		}
		task.running.Store(false)
		a.volumeWork.Add(r.Volume)
	})
}

// awaitKept returns once the controller has made the snapshot of the present state one that users can see.
func (a *adapter) awaitKept(ctx context.Context, r model.RollbackRequest) error {
	brief, cancel := context.WithTimeout(ctx, keepPatience)
	defer cancel()
	now, err := a.volumes.Await(brief, r.Volume, func(now *v1alpha1.Volume) bool {
		return now != nil && now.Spec.Rollback != nil && now.Spec.Rollback.ID == r.ID && now.Spec.Rollback.Kept
	})
	switch {
	case err != nil:
		return cmp.Or(ctx.Err(), fmt.Errorf("VolumeSnapshot %s was not ready within %v: see the log of berth's controller, and berth check for snapshot %s", r.KeepAs, keepPatience, r.KeptName()))
	case now.Spec.Move != "" || now.Spec.Epoch != now.Spec.Rollback.Epoch:
		return errors.New("the volume has begun to move")
	}
	return nil
}
