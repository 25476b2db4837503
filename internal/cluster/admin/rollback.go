package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/cluster/inspect"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/moveplan"
	"berth.io/berth/internal/model/nodecapacity"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/jobs"
)

// rollbackPoll is how often a command looks at the rollback that it follows.
const rollbackPoll = 200 * time.Millisecond

// Rollback is a rollback that has been checked, and may not have begun.
type Rollback struct {
	model.RollbackSummary
	client *kube.Client
	// volume has the rollback in its spec.
	volume *v1alpha1.Volume
}

// PlanRollback checks what the API can show of a claim's rollback, or finds the one that is under way. The agent checks the rest
// before any pod is evicted. It changes nothing, and fails with ErrRefused, among other errors.
func PlanRollback(ctx context.Context, client *kube.Client, order model.RollbackOrder) (*Rollback, error) {
	refuse := func(format string, args ...any) (*Rollback, error) {
		return nil, fmt.Errorf("%w; %w", fmt.Errorf(format, args...), ErrRefused)
	}
	claim, err := client.Claims.In(order.Namespace).Get(ctx, order.Claim)
	if err != nil {
		return nil, err
	}
	v, err1 := volumeOfClaim(ctx, client, claim)
	taken, err2 := volumeOfSnapshot(ctx, client, order.Namespace, order.Snapshot)
	if err := cmp.Or(err1, err2); err != nil {
		return nil, err
	}
	switch {
	case v == nil:
		return refuse("claim %s has no volume of berth's", kube.Key(claim))
	case taken == nil:
		return refuse("VolumeSnapshot %s/%s is not a ready snapshot of berth's", order.Namespace, order.Snapshot)
	}
	r := &Rollback{client: client, volume: v, RollbackSummary: model.RollbackSummary{RollbackOrder: order, Taken: model.VolumeOf(taken).SnapshotTime}}
	last := model.RollbackCondition(v)
	running := v.Spec.Rollback != nil && last.Status != metav1.ConditionTrue && last.Status != metav1.ConditionFalse
	if running && v.Spec.Rollback.Snapshot == taken.Name {
		r.Begun, r.KeepAs = v.Spec.Rollback.ID, v.Spec.Rollback.KeepAs
		return r, nil
	}
	node, err := client.NodeStorages.Find(ctx, v.Spec.Node)
	switch r.Unfinished = last.Reason == v1alpha1.RollbackWriting; {
	case err != nil:
		return nil, err
	case running && !r.Unfinished:
		return refuse("claim %s is being rolled back to another snapshot", kube.Key(claim))
	case taken.Spec.Source != v.Name && v.Spec.Source != taken.Name:
		return refuse("snapshot %s is of another volume; restore it to a new claim instead", order.Snapshot)
	case v.Spec.Move != "" || taken.Spec.Move != "":
		return refuse("claim %s or its snapshot is moving", kube.Key(claim))
	case taken.Spec.Node != v.Spec.Node:
		return refuse("snapshot %s is on node %s, and the claim on %s: first run berth volume move volume/%s --to %[3]s", order.Snapshot, taken.Spec.Node, v.Spec.Node, taken.Name)
	case nodecapacity.Silence(node) != "":
		return refuse("node %s: %s", v.Spec.Node, nodecapacity.Silence(node))
	}
	request := model.NewRollback(order.Claim, order.KeepAs, order.KeepIn)
	v.Spec.Rollback = &v1alpha1.VolumeRollback{
		ID: request.ID, VolumeUID: v.UID, Epoch: v.Spec.Epoch, Snapshot: taken.Name, KeepAs: request.KeepAs, KeepIn: order.KeepIn, Force: order.Force,
	}
	if r.KeepAs = request.KeepAs; !r.Unfinished {
		if other, err := client.Snapshots.In(order.Namespace).Find(ctx, r.KeepAs); err != nil {
			return nil, err
		} else if other != nil {
			return refuse("VolumeSnapshot %s exists; give --keep-as another name", kube.Key(other))
		}
		if r.KeepIn, err = keptIn(node, v, taken); err != nil {
			return refuse("its present state cannot be kept: %w", err)
		}
	}
	if obstacle, err := r.checkPods(ctx, claim); err != nil {
		return nil, err
	} else if obstacle != "" {
		return refuse("%s", obstacle)
	}
	return r, nil
}

// volumeOfClaim returns nil unless the claim is bound to a volume of berth's.
func volumeOfClaim(ctx context.Context, client *kube.Client, claim *corev1.PersistentVolumeClaim) (*v1alpha1.Volume, error) {
	pv, err := client.PersistentVolumes.Find(ctx, cmp.Or(claim.Spec.VolumeName, "-"))
	if err != nil || pv == nil || inspect.Handle(pv) == "" || pv.Spec.ClaimRef == nil || pv.Spec.ClaimRef.UID != claim.UID {
		return nil, err
	}
	return client.Volumes.Find(ctx, inspect.Handle(pv))
}

// volumeOfSnapshot returns nil unless the VolumeSnapshot is ready, and berth's, and its content names it in turn.
func volumeOfSnapshot(ctx context.Context, client *kube.Client, namespace, name string) (*v1alpha1.Volume, error) {
	object, err := client.Snapshots.In(namespace).Get(ctx, name)
	if err != nil || !object.Status.ReadyToUse || object.DeletionTimestamp != nil {
		return nil, err
	}
	content, err := client.SnapshotContents.Find(ctx, cmp.Or(object.Status.BoundVolumeSnapshotContentName, "-"))
	if err != nil || content == nil || inspect.SnapshotHandle(content) == "" || content.Spec.VolumeSnapshotRef.UID != object.UID {
		return nil, err
	}
	return client.Volumes.Find(ctx, inspect.SnapshotHandle(content))
}

// keptIn returns the pool that is likely to keep a volume's present state. Only the agent knows how much data that has.
func keptIn(node *v1alpha1.NodeStorage, v, taken *v1alpha1.Volume) (pool string, err error) {
	request, pools := model.RollbackOf(v), []string{v.Spec.Pool, taken.Spec.Pool}
	if request.KeepIn != "" {
		pools = []string{request.KeepIn}
	}
	for _, pool = range pools {
		demand := model.SnapshotRequest{Name: request.KeptName(), Pool: pool, ObjectName: request.KeepAs}.Demand(model.VolumeOf(v).Origin())
		demand.DataBytes = v.Status.UsedBytes
		if _, err = placement.Fit(nodecapacity.Capacity(node, nil), placement.Request{Claims: []placement.Demand{demand}}); err == nil {
			break
		}
	}
	return pool, err
}

// checkPods notes the claim's pods, and says why they cannot be evicted.
func (r *Rollback) checkPods(ctx context.Context, claim *corev1.PersistentVolumeClaim) (obstacle string, _ error) {
	pods, err := inspect.PodsOf(ctx, r.client, claim)
	if err != nil || r.Unfinished { // None of them has started.
		return "", err
	}
	for _, pod := range pods {
		spec := r.volume.Spec.Rollback
		r.Pods = append(r.Pods, pod.Name)
		spec.GraceSeconds = max(spec.GraceSeconds, int32(min(ptr.Deref(pod.Spec.TerminationGracePeriodSeconds, 0), 1<<30)))
		switch node, err := r.client.Nodes.Find(ctx, pod.Spec.NodeName); {
		case err != nil:
			return "", err
		case pod.DeletionTimestamp != nil:
			continue
		case moveplan.Ephemeral(claim):
			return fmt.Sprintf("the claim is an ephemeral volume of pod %s, and would be deleted with it", pod.Name), nil
		case metav1.GetControllerOf(pod) == nil && !r.Force:
			return fmt.Sprintf("pod %s has no controller to make it again; --force evicts it all the same", pod.Name), nil
		case node != nil && node.Spec.Unschedulable:
			return fmt.Sprintf("node %s is cordoned, so pod %s could not start again; uncordon it, or stop the pod first", node.Name, pod.Name), nil
		}
		if err := r.client.CheckEviction(ctx, pod); err != nil {
			return fmt.Sprintf("pod %s cannot be evicted: %v", pod.Name, err), ctx.Err()
		}
	}
	return "", nil
}

// Run begins the rollback unless it has begun, and returns once it has ended. If ctx ends first, it goes on.
func (r *Rollback) Run(ctx context.Context, show func(doing string, doneBytes, totalBytes int64)) error {
	if r.Begun == "" {
		if err := r.start(ctx); err != nil {
			return err
		}
	}
	request := model.RollbackOf(r.volume)
	for ; ctx.Err() == nil; _ = async.Sleep(ctx, rollbackPoll) {
		v, err1 := r.client.Volumes.Find(ctx, request.Volume)
		node, err2 := r.client.NodeStorages.Find(ctx, r.volume.Spec.Node)
		if err := cmp.Or(err1, err2); err != nil {
			show("waiting for the API server: "+err.Error(), 0, 0)
			continue
		}
		if v == nil || v.Spec.Erase || v.Spec.Forgotten || v.Spec.Rollback == nil || v.Spec.Rollback.ID != request.ID {
			return errors.New("its Volume has been deleted or given up, or no longer asks for this rollback")
		}
		switch condition := model.RollbackCondition(v); {
		case v.Annotations[v1alpha1.ParkedAnnotation] != "" && condition.Status != metav1.ConditionUnknown:
			show("waiting for its pods to be let back on the node", 0, 0)
		case condition.Status == metav1.ConditionTrue:
			r.Unfinished = !v.Spec.Rollback.Kept // Only the agent knew whether there was a state to keep.
			return nil
		case condition.Status == metav1.ConditionFalse:
			return fmt.Errorf("claim %s/%s is as it was: %s", r.Namespace, r.Claim, condition.Message)
		case nodecapacity.Silence(node) != "":
			show("waiting for node "+v.Spec.Node+": "+nodecapacity.Silence(node), 0, 0)
		default:
			var job v1alpha1.JobStatus
			if i := slices.IndexFunc(node.Status.Jobs, func(j v1alpha1.JobStatus) bool {
				return j.ID == jobs.ID(model.JobRollback, v.Name) || j.ID == jobs.ID(model.JobSnapshot, request.KeptName())
			}); i >= 0 {
				job = node.Status.Jobs[i]
			}
			show(r.Doing(condition.Reason, job.Reason), job.DoneBytes, job.TotalBytes)
		}
	}
	return ctx.Err()
}

// start writes the spec, unless that has changed since it was checked. The status may have.
func (r *Rollback) start(ctx context.Context) error {
	var changed error
	err := r.client.Volumes.Edit(ctx, r.volume.Name, func(now *v1alpha1.Volume) {
		if now.UID != r.volume.UID || now.Generation != r.volume.Generation {
			changed = fmt.Errorf("its Volume has changed meanwhile: try again; %w", ErrRefused)
		} else {
			now.Spec.Rollback = r.volume.Spec.Rollback
		}
	})
	return cmp.Or(err, changed)
}
