package standalone

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/model/snapshot"
	"berth.io/berth/internal/node/control"
	"berth.io/berth/internal/standalone/store"
	"berth.io/berth/internal/storage/volumes"
)

// progressPeriod is how often a command is told how far its work has come.
const progressPeriod = 100 * time.Millisecond

// rollback is one that has been checked.
type rollback struct {
	model.RollbackSummary
	request model.RollbackRequest
	volume  model.Volume
	grace   time.Duration
}

// volumeOf returns the ledger's name for what a claim or a VolumeSnapshot has.
func (n *Node) volumeOf(source placement.DataSource) (string, error) {
	origin, err := volumeFinder(n.agent.Volumes.Get).sources(n.store.Snapshot())(source)
	if err != nil {
		return "", control.BadInput(fmt.Errorf("in namespace %s, %s %w", source.Namespace, source, err))
	}
	return origin.Name, nil
}

func (n *Node) planRollback(order model.RollbackOrder) (r rollback, _ error) {
	objects := n.store.Snapshot()
	r.RollbackOrder, r.request = order, model.NewRollback(order.Claim, order.KeepAs, order.KeepIn)
	var noClaim, noSnapshot error
	r.request.Volume, noClaim = n.volumeOf(placement.DataSource{Namespace: order.Namespace, Name: order.Claim})
	r.request.Snapshot, noSnapshot = n.volumeOf(placement.DataSource{Namespace: order.Namespace, Name: order.Snapshot, Snapshot: true})
	if err := cmp.Or(noClaim, noSnapshot); err != nil {
		return r, err
	}
	plan, err := n.agent.Volumes.PlanRollback(r.request)
	if errors.Is(err, model.ErrInvalid) || errors.Is(err, model.ErrNotFound) {
		return r, control.BadInput(err)
	} else if err != nil {
		return r, fmt.Errorf("claim %s/%s cannot be rolled back: %w", order.Namespace, order.Claim, err)
	}
	users := n.cluster.pauses.Users(plan.Volume)
	r.volume, r.grace, r.Pods, r.Taken, r.KeepAs, r.KeepIn = plan.Volume, users.Grace, users.Names, plan.Snapshot.SnapshotTime, r.request.KeepAs, plan.Keep.Pool
	switch {
	case plan.Volume.RollingBackTo == r.request.Snapshot:
		r.Begun, r.KeepAs = cmp.Or(order.Begun, plan.Volume.RollbackID), ""
	case plan.Volume.RollingBackTo != "":
		r.Unfinished = true
	case users.Obstacle != "":
		return r, fmt.Errorf("claim %s/%s cannot be rolled back now: %s", order.Namespace, order.Claim, users.Obstacle)
	case objects.At(store.KeyFor[*snapshot.VolumeSnapshot](order.Namespace, r.KeepAs)) != nil:
		return r, control.BadInput(fmt.Errorf("VolumeSnapshot %s/%s exists; give --keep-as another name", order.Namespace, r.KeepAs))
	}
	return r, nil
}

// rollBack pauses a claim's pods, and rolls its volume back. If ctx ends before the
// volume is being written, it stays as it is. Otherwise the rollback goes on.
func (n *Node) rollBack(ctx context.Context, order model.RollbackOrder, tell func(control.MoveEvent)) error {
	r, err := n.planRollback(order)
	if err != nil {
		return err
	}
	var reason atomic.Value
	reason.Store(v1alpha1.RollbackStoppingPods)
	defer async.Start(ctx, func(ctx context.Context) {
		async.Every(ctx, progressPeriod, func() {
			job, _ := n.agent.Volumes.RollbackJob(r.request)
			tell(control.MoveEvent{Doing: r.Doing(reason.Load().(string), job.Reason), DoneBytes: job.DoneBytes, TotalBytes: job.TotalBytes})
		})
	})()
	resume := func() {}
	defer func() { resume() }()
	if r.volume.RollingBackTo = r.request.Snapshot; r.Begun != "" {
		r.request.ID = r.Begun
	} else if err := n.agent.Volumes.BeginRollback(ctx, r.request, volumes.RollbackSteps{
		Patience: r.grace + model.RollbackPatience,
		Stop:     func() { resume = n.cluster.pauses.Pause(r.volume) },
		Stopped:  func() { reason.Store(v1alpha1.RollbackSnapshotting) },
		Kept:     func(_ context.Context, kept model.Volume) error { return n.storeKept(order.Claim, kept) },
	}); err != nil {
		return fmt.Errorf("claim %s/%s is as it was: %w", order.Namespace, order.Claim, err)
	}
	reason.Store(v1alpha1.RollbackWriting)
	return n.agent.Volumes.AwaitRollback(ctx, r.request.Volume, r.request.ID)
}

// storeKept gives a snapshot that a rollback has taken its VolumeSnapshot.
func (n *Node) storeKept(claim string, kept model.Volume) error {
	n.changing.Lock()
	defer n.changing.Unlock()
	s := stamp(&snapshot.VolumeSnapshot{
		TypeMeta:   metav1.TypeMeta{APIVersion: snapshot.APIVersion, Kind: "VolumeSnapshot"},
		ObjectMeta: metav1.ObjectMeta{Namespace: kept.ClaimNamespace, Name: kept.ClaimName},
		Spec:       snapshot.Spec{Source: snapshot.Source{PersistentVolumeClaimName: claim}},
	})
	s.Status = snapshot.Status{
		BoundVolumeSnapshotContentName: kept.Name, ReadyToUse: true,
		CreationTime: &metav1.Time{Time: kept.SnapshotTime}, RestoreSize: resource.NewQuantity(kept.SizeBytes, resource.BinarySI),
	}
	if n.store.Snapshot().At(manifest.KeyOf(s)) != nil {
		return fmt.Errorf("VolumeSnapshot %s has been made meanwhile", s.Name)
	}
	defer n.forgetUnclaimed()
	return n.put(s)
}
