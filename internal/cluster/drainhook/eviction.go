package drainhook

import (
	"context"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model/nodecapacity"
	"berth.io/berth/internal/model/podspec"
)

// remembered is how long after a move's end an eviction of its pod's name is taken for a drain's retry. kubectl retries every five seconds.
const remembered = time.Minute

// decide answers the eviction of a pod. Its UID is empty unless the caller has given it, which kubectl does not.
func (h *hook) decide(ctx context.Context, target v1alpha1.MovingPod) answer {
	// A cache may not yet show the cordon that a drain has just made.
	var node *corev1.Node
	pod, err := h.Client.Pods.In(target.Namespace).Find(ctx, target.Name)
	if pod != nil && pod.Spec.NodeName != "" {
		node, err = h.Client.Nodes.Find(ctx, pod.Spec.NodeName)
	}
	meant := pod != nil && target.UID == pod.UID
	switch {
	case node != nil && node.Spec.Unschedulable && (meant || target.UID == ""):
		return h.decideOnNode(ctx, pod, node)
	case meant && err == nil:
		return answer{}
	}
	move := latest(h.moves.Indexed(podKey(target.Namespace + "/" + target.Name)))
	source := h.source(move)
	switch drained := source != nil && source.Spec.Unschedulable; {
	case drained && !move.Status.Ended():
		return underWay(move)
	case drained && err != nil:
		return retry("berth could not read the pod or its node: %v", err)
	case drained:
		return afterDeparture(move, source)
	case err != nil:
		h.Log.Warn("let an eviction through unchecked", "pod", target.Namespace+"/"+target.Name, "error", err)
		return warn("berth could not check whether the volumes of pod %s/%s should move: %v", target.Namespace, target.Name, err)
	}
	return answer{}
}

// afterDeparture answers for a pod that has left a cordoned node, once its move has ended.
func afterDeparture(move *v1alpha1.VolumeMove, source *corev1.Node) answer {
	status := move.Status
	switch left := status.Outcome == v1alpha1.MoveCommitted && status.Node != status.SourceNode; {
	case left && status.Phase == v1alpha1.MoveSucceeded:
		return moved(move)
	case left:
		return keptOldCopy(move)
	case staying(source):
		return warn("node %s keeps %s", source.Name, subject(move))
	}
	return refuse("the pod has left node %s, which still holds %s. VolumeMove %s says: %s. To move the data: kubectl berth evacuate %[1]s",
		source.Name, subject(move), move.Name, status.Message)
}

// decideOnNode answers for a pod that is on a cordoned node.
func (h *hook) decideOnNode(ctx context.Context, pod *corev1.Pod, node *corev1.Node) answer {
	var moves []*v1alpha1.VolumeMove
	for _, name := range podspec.ClaimNames(pod) {
		moves = append(moves, h.moves.Indexed(claimKey(pod.Namespace+"/"+name))...)
	}
	// Whoever has begun a move, it needs the node until it ends.
	last := latest(moves)
	if last != nil && !last.Status.Ended() {
		return underWay(last)
	}
	claims, err := h.sortClaims(ctx, pod.Namespace, podspec.ClaimNames(pod), node)
	var a answer
	switch {
	case staying(node) && len(claims.moving) > 0:
		return warn("node %s keeps %s, because of its annotation %s", node.Name, describe(claims.moving), v1alpha1.OnDrainAnnotation)
	case staying(node):
		return a
	case len(claims.moving) > 0:
		a, err = h.move(ctx, pod, node)
	case last != nil && last.Status.Phase == v1alpha1.MoveFailed && last.Status.Outcome == v1alpha1.MoveCommitted && last.Status.SourceNode == nodecapacity.NodeID(node):
		return keptOldCopy(last)
	}
	if err != nil {
		h.Log.Warn("held an eviction", "pod", kube.Key(pod), "error", err)
		return retry("berth could not check or move the pod's volumes: %v. %s", err, howToStay(node.Name))
	}
	return a
}

// staying says whether the operator has asked that drains of a node move nothing.
func staying(node *corev1.Node) bool {
	return node.Annotations[v1alpha1.OnDrainAnnotation] == v1alpha1.OnDrainStay
}

// latest returns a move that is under way, or else the last that is still remembered, or nil.
func latest(moves []*v1alpha1.VolumeMove) (last *v1alpha1.VolumeMove) {
	if i := slices.IndexFunc(moves, func(move *v1alpha1.VolumeMove) bool { return !move.Status.Ended() }); i >= 0 {
		return moves[i]
	}
	since := time.Now().Add(-remembered)
	for _, move := range moves {
		if conditions := move.Status.Conditions; len(conditions) > 0 && conditions[0].LastTransitionTime.After(since) {
			last, since = move, conditions[0].LastTransitionTime.Time
		}
	}
	return last
}

// source returns the node that a move leaves, or nil.
func (h *hook) source(move *v1alpha1.VolumeMove) *corev1.Node {
	if move == nil {
		return nil
	}
	if nodes := h.nodes.Indexed(move.Status.SourceNode); len(nodes) > 0 {
		return nodes[0]
	}
	return h.nodes.Get(move.Annotations[nodeAnnotation])
}
