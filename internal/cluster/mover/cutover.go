package mover

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/cluster/inspect"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/moveplan"
	"berth.io/berth/internal/model/podspec"
)

// cutoverPatience is how long a cutover that cannot go on keeps pods from their volumes, before it is undone.
const cutoverPatience = 2 * time.Minute

// parked is a node ID that no node has. A kubelet unstages a volume only while none of its pods
// wants it, so during a move within one node the pod's successor has to wait unscheduled.
const parked = "berth.io-moving"

// claim returns a volume's claim, and never a successor of the same name. It is nil if there is none.
func (r *run) claim(ctx context.Context, moving v1alpha1.MovingVolume) (*corev1.PersistentVolumeClaim, error) {
	if moving.ClaimName == "" {
		return nil, nil
	}
	claim, err := r.client.Claims.In(moving.ClaimNamespace).Find(ctx, moving.ClaimName)
	if claim == nil || claim.UID != moving.ClaimUID {
		return nil, err
	}
	return claim, nil
}

// pods returns those on a node that use the move's claims.
func (r *run) pods(ctx context.Context, id string) (pods []*corev1.Pod, _ error) {
	claims := map[string][]string{}
	for _, moving := range r.status.Volumes {
		if claim, err := r.claim(ctx, moving); err != nil {
			return nil, err
		} else if claim != nil {
			claims[claim.Namespace] = append(claims[claim.Namespace], claim.Name)
		}
	}
	for _, node := range r.Nodes.Indexed(id) {
		for namespace, names := range claims {
			all, err := r.client.Pods.In(namespace).Where("spec.nodeName", node.Name).List(ctx)
			if err != nil {
				return nil, err
			}
			pods = append(pods, slices.DeleteFunc(all, func(pod *corev1.Pod) bool {
				return !moveplan.Active(pod) || !slices.ContainsFunc(podspec.ClaimNames(pod), func(name string) bool { return slices.Contains(names, name) })
			})...)
		}
	}
	return pods, nil
}

// evict calls do, which evicts or only pretends to, with each pod that is not stopping yet. It says why the API server refuses one.
func evict(ctx context.Context, pods []*corev1.Pod, do func(context.Context, *corev1.Pod) error) (refusal string, _ error) {
	for _, pod := range pods {
		if pod.DeletionTimestamp != nil {
			continue
		}
		err := do(ctx, pod)
		switch _, refused := errors.AsType[*apierrors.StatusError](err); {
		case err == nil, apierrors.IsConflict(err): // Another has its name by now.
		case refused:
			refusal = cmp.Or(refusal, fmt.Sprintf("waiting to evict pod %s/%s: %v", pod.Namespace, pod.Name, err))
		default:
			return "", err
		}
	}
	return refusal, nil
}

// beginCutover goes on to the next phase once the pods may be evicted, and can still run where the volumes go.
func (r *run) beginCutover(ctx context.Context) error {
	pods, err := r.pods(ctx, r.status.SourceNode)
	if err != nil {
		return err
	}
	if refusal, err := evict(ctx, pods, r.client.CheckEviction); err != nil || refusal != "" {
		r.status.Message = refusal
		return err
	}
	cluster, err := inspect.ForMoves(ctx, r.client)
	if err != nil {
		return err
	}
	if refusal := cluster.Recheck(r.move); refusal != nil {
		return r.abort(ctx, refusal.Error())
	}
	r.status.Phase, r.status.Message, r.status.CutoverTime = v1alpha1.MoveCuttingOver, "stopping its pods", new(metav1.NowMicro())
	if len(pods) > 0 {
		r.status.Pods = moveplan.Named(pods)
	}
	defer failpoint.MoveCuttingOver.Reach()
	return r.save(ctx)
}

// cutOver steers new pods to the new node, evicts those on the old one, and commits once every volume has been received.
func (r *run) cutOver(ctx context.Context, s survey) error {
	r.again(cutoverPeriod)
	status, node := r.status, r.status.Node
	if node == status.SourceNode {
		node = parked
	}
	waiting, err := r.repointAll(ctx, node, func(moving v1alpha1.MovingVolume) string { return moving.Pool })
	if _, refused := errors.AsType[*apierrors.StatusError](err); refused && !apierrors.IsConflict(err) {
		waiting = "cannot point its PersistentVolume at the new node: " + err.Error()
	} else if err != nil {
		return err
	}
	if waiting == "" && s.received && r.silence(status.Node) == "" {
		return r.decide(ctx, v1alpha1.MoveCommitted, v1alpha1.MoveFinishing, "switching to the new copy")
	}
	pods, err := r.pods(ctx, status.SourceNode)
	if err != nil {
		return err
	}
	problem, refusal := cmp.Or(s.problem, waiting), ""
	if problem == "" && s.caughtUp {
		if refusal, err = evict(ctx, pods, r.client.Evict); err != nil {
			return err
		}
		failpoint.MoveEvicted.Reach()
	}
	if len(pods) == 0 {
		problem = cmp.Or(problem, s.held) // Something other than a pod has the volume.
	}
	// A budget may take its time while all the pods still run. Once one waits for its volume, it may never allow the next.
	if running := slices.DeleteFunc(pods, func(pod *corev1.Pod) bool { return pod.DeletionTimestamp != nil }); len(running) < len(status.Pods) {
		problem = cmp.Or(problem, refusal)
	}
	if status.Message = cmp.Or(refusal, "stopping its pods, and copying the last changes"); problem == "" {
		r.stalled.Delete(r.move.UID)
		return nil
	}
	switch since, _ := r.stalled.LoadOrStore(r.move.UID, time.Now()); {
	case time.Since(since.(time.Time)) > cutoverPatience:
		return r.abort(ctx, fmt.Sprintf("it could not go on for %v: %s", cutoverPatience, problem))
	case time.Since(since.(time.Time)) > cutoverPeriod: // Most last a moment, and are not worth a write.
		status.Message = problem
	}
	return nil
}

// finish carries out a commit.
func (r *run) finish(ctx context.Context) error {
	r.again(copyingPeriod)
	status := r.status
	failure := ""
	for i := range status.Volumes {
		failure = cmp.Or(failure, r.hearStandby(&status.Volumes[i]))
		if err := r.switchVolume(ctx, &status.Volumes[i]); err != nil {
			return err
		}
	}
	if i := slices.IndexFunc(status.Volumes, func(moving v1alpha1.MovingVolume) bool { return !moving.Switched }); i >= 0 {
		if r.givenUp(status.Volumes[i].Name) {
			return r.end(ctx, r.bereaved(status.Volumes[i]))
		}
		status.Message = cmp.Or(r.silence(status.Node), r.report(status.Node, status.Volumes[i].Transfer).Reason, failure, "switching to the new copy")
		return nil
	}
	if err := r.save(ctx); err != nil {
		return err
	}
	if settled, err := r.settle(ctx, status.Node, status.SourceNode, func(moving v1alpha1.MovingVolume) string { return moving.Pool }); err != nil || !settled {
		return err
	}
	if r.move.Spec.Promote != nil {
		return r.end(ctx, "")
	}
	var kept []string
	for _, moving := range status.Volumes {
		switch old := r.report(status.SourceNode, moving.Transfer); {
		case r.Storages.Get(status.SourceNode) == nil:
			kept = append(kept, fmt.Sprintf("node %s was forgotten before the old copy of volume %s was verified and erased", status.SourceNode, moving.Name))
		case old.Done != v1alpha1.TransferRelease && r.givenUp(moving.Name):
			kept = append(kept, r.bereaved(moving))
		case old.Done != v1alpha1.TransferRelease:
			status.Message = cmp.Or(r.silence(status.SourceNode), r.doubt(r.Volumes.Get(moving.Name), status.Node), "verifying and erasing the old copy")
			return nil
		case old.Old != nil:
			kept = append(kept, fmt.Sprintf("node %s keeps the old copy of volume %s as %s, because %s", status.SourceNode, moving.Name, old.Old.Name, old.Old.Kept))
		}
	}
	return r.end(ctx, strings.Join(kept, "; "))
}

// givenUp says whether an operator has forgotten a volume, or its new node.
func (r *run) givenUp(name string) bool {
	if v := r.Volumes.Get(name); v != nil {
		return v.Spec.Forgotten
	}
	return r.Storages.Get(r.status.Node) == nil
}

func (r *run) bereaved(moving v1alpha1.MovingVolume) string {
	return fmt.Sprintf("volume %s was forgotten on node %s, so node %s keeps its old copy, which berth check names", moving.Name, r.status.Node, r.status.SourceNode)
}

// switchVolume makes a Volume name its new place, and notes when the node there has taken it up.
func (r *run) switchVolume(ctx context.Context, moving *v1alpha1.MovingVolume) error {
	if moving.Switched {
		return nil
	}
	v, err := r.client.Volumes.Find(ctx, moving.Name)
	if err != nil || v == nil {
		return err // Its node reports it as an orphan.
	}
	// One that was restored from a backup meanwhile is not marked.
	unmarked := v.Spec.Move == "" && v.Spec.Node == r.status.SourceNode && r.report(r.status.Node, moving.Transfer).New != nil
	if v.Spec.Epoch == moving.Epoch-1 && unmarked {
		v.Spec.Move = r.move.UID
		if v, err = r.client.Volumes.Update(ctx, v); err != nil {
			return err
		}
	}
	if v.Spec.Epoch < moving.Epoch && v.Spec.Move == r.move.UID {
		v.Spec.Node, v.Spec.Pool, v.Spec.Epoch = r.status.Node, moving.Pool, moving.Epoch
		if moving.Standby != "" {
			v.Spec.Standby = r.promoted(v, *moving)
		}
		delete(v.Annotations, v1alpha1.HeirAnnotation)
		if storage := r.Storages.Get(v.Spec.Node); storage != nil && storage.Annotations[v1alpha1.HeirAnnotation] != "" {
			metav1.SetMetaDataAnnotation(&v.ObjectMeta, v1alpha1.HeirAnnotation, storage.Annotations[v1alpha1.HeirAnnotation])
		}
		defer failpoint.MoveRecorded.Reach()
		_, err = r.client.Volumes.Update(ctx, v)
		return err
	}
	moving.Switched = v.Spec.Epoch == moving.Epoch && v.Status.Epoch == moving.Epoch && model.VolumeOf(v).State == model.VolumeReady
	return nil
}

// undo gives the volumes back to their pods. A node that is silent undoes its part when it returns.
func (r *run) undo(ctx context.Context) error {
	r.again(copyingPeriod)
	status, why := r.status, r.status.Message
	settled, err := r.settle(ctx, status.SourceNode, status.Node, func(moving v1alpha1.MovingVolume) string {
		if v := r.Volumes.Get(moving.Name); v != nil {
			return v.Spec.Pool
		}
		return ""
	})
	if status.Message = why; err != nil || !settled {
		return err
	}
	for _, moving := range status.Volumes {
		for _, id := range nodesOf(r.move) {
			if moving.Standby == "" && r.report(id, moving.Transfer).Done != v1alpha1.TransferUndo && r.silence(id) == "" {
				return nil
			}
		}
	}
	return r.end(ctx, why)
}

// settle points the PersistentVolumes at the node that has the volumes for good, evicts
// the pods that were bound to the other meanwhile, and then lets go of the Volumes.
func (r *run) settle(ctx context.Context, node, other string, poolOf func(v1alpha1.MovingVolume) string) (settled bool, _ error) {
	if r.status.CutoverTime != nil {
		waiting, err := r.repointAll(ctx, node, poolOf)
		if err == nil && waiting == "" && other != node {
			waiting, err = r.evictStrays(ctx, other)
		}
		if err != nil || waiting != "" {
			r.status.Message = waiting
			return false, err
		}
	}
	for _, moving := range r.status.Volumes {
		v, err := r.client.Volumes.Find(ctx, moving.Name)
		if v != nil && v.Spec.Move == r.move.UID {
			v.Spec.Move = ""
			_, err = r.client.Volumes.Update(ctx, v)
		}
		if err != nil {
			return false, err
		}
	}
	return true, nil
}

// evictStrays evicts the pods that were bound to a node which does not have their volumes. No kubelet
// confirms the end of one on a dead node, and none need: without its volumes it has never started.
func (r *run) evictStrays(ctx context.Context, id string) (refusal string, _ error) {
	strays, err := r.pods(ctx, id)
	if err != nil {
		return "", err
	}
	if r.move.Spec.Promote != nil && r.silence(id) != "" {
		// The node is off. Those that are stopping already are evicted too, since nothing else would end them.
		for _, pod := range strays {
			pod.DeletionTimestamp = nil
		}
		return evict(ctx, strays, r.client.EvictNow)
	}
	for _, pod := range strays {
		if pod.Status.Phase == corev1.PodPending && r.silence(id) != "" && !slices.Contains(r.status.Pods, moveplan.Named([]*corev1.Pod{pod})[0]) {
			if err := r.client.EvictNow(ctx, pod); err != nil && !apierrors.IsConflict(err) {
				return "", err
			}
		}
	}
	return evict(ctx, strays, r.client.Evict)
}
