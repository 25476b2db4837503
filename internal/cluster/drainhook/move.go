package drainhook

import (
	"context"
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/component-helpers/storage/volume"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/cluster/inspect"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model/moveplan"
	"berth.io/berth/internal/model/nodecapacity"
	"berth.io/berth/internal/model/podspec"
)

// A drain's VolumeMove has the name of the node, and the key of the pod whose eviction made it.
const (
	nodeAnnotation = "berth.io/drained-node"
	podAnnotation  = "berth.io/drained-pod"
)

func claimKey(key string) string { return "claim/" + key }
func podKey(key string) string   { return "pod/" + key }
func nodeKey(name string) string { return "node/" + name }

func moveKeys(move *v1alpha1.VolumeMove) (keys []string) {
	if node := move.Annotations[nodeAnnotation]; node != "" {
		keys = append(keys, nodeKey(node), podKey(move.Annotations[podAnnotation]))
	}
	for _, claim := range claimsOf(move) {
		keys = append(keys, claimKey(claim))
	}
	for _, pod := range move.Status.Pods {
		keys = append(keys, podKey(pod.Namespace+"/"+pod.Name))
	}
	return keys
}

// claimsOf returns the keys of a move's claims, as far as they are known.
func claimsOf(move *v1alpha1.VolumeMove) (keys []string) {
	for _, v := range move.Status.Volumes {
		if v.ClaimName != "" {
			keys = append(keys, v.ClaimNamespace+"/"+v.ClaimName)
		}
	}
	if len(keys) == 0 && move.Spec.ClaimName != "" {
		return []string{move.Spec.ClaimNamespace + "/" + move.Spec.ClaimName}
	}
	return keys
}

// sorted has the keys of the claims whose volumes are on a node, by what their classes say.
type sorted struct {
	moving, staying []string
	// first is the Volume of the first that moves.
	first *v1alpha1.Volume
}

func (h *hook) sortClaims(ctx context.Context, namespace string, names []string, node *corev1.Node) (s sorted, _ error) {
	for _, name := range names {
		claim, v, err := h.volumeOf(ctx, namespace, name)
		if err != nil {
			return s, err
		}
		if v == nil || v.Spec.Node != nodecapacity.NodeID(node) {
			continue
		}
		var class *storagev1.StorageClass
		if name := volume.GetPersistentVolumeClaimClass(claim); name != "" {
			if class, err = h.Client.Classes.Find(ctx, name); err != nil {
				return s, err
			}
		}
		if class == nil || class.Parameters[v1alpha1.OnDrainParameter] != v1alpha1.OnDrainMove {
			s.staying = append(s.staying, kube.Key(claim))
		} else if s.moving = append(s.moving, kube.Key(claim)); s.first == nil {
			s.first = v
		}
	}
	return s, nil
}

// volumeOf returns no Volume unless the claim has one of berth's, and outlives its pod.
func (h *hook) volumeOf(ctx context.Context, namespace, name string) (*corev1.PersistentVolumeClaim, *v1alpha1.Volume, error) {
	claim, err := h.Client.Claims.In(namespace).Find(ctx, name)
	if claim == nil || claim.Spec.VolumeName == "" || claim.DeletionTimestamp != nil || moveplan.Ephemeral(claim) {
		return nil, nil, err
	}
	pv, err := h.Client.PersistentVolumes.Find(ctx, claim.Spec.VolumeName)
	if pv == nil || inspect.Handle(pv) == "" {
		return nil, nil, err
	}
	v, err := h.Client.Volumes.Find(ctx, inspect.Handle(pv))
	return claim, v, err
}

// together returns the sorted names of a pod's claims, and of all that other pods tie to them.
func together(pod *corev1.Pod, others []*corev1.Pod) []string {
	names := podspec.ClaimNames(pod)
	for i := 0; i < len(names); i++ {
		for _, other := range others {
			if theirs := podspec.ClaimNames(other); moveplan.Active(other) && slices.Contains(theirs, names[i]) {
				names = append(names, slices.DeleteFunc(theirs, func(name string) bool { return slices.Contains(names, name) })...)
			}
		}
	}
	slices.Sort(names)
	return names
}

// move makes the VolumeMove for a pod's claims, unless there is one. Its name is the same
// for every pod that shares them, so the API server lets only one be made, and a failure stands.
func (h *hook) move(ctx context.Context, pod *corev1.Pod, node *corev1.Node) (answer, error) {
	others, err := h.Client.Pods.In(pod.Namespace).Where("spec.nodeName", node.Name).List(ctx)
	if err != nil {
		return answer{}, err
	}
	claims, err := h.sortClaims(ctx, pod.Namespace, together(pod, others), node)
	switch {
	case err != nil:
		return answer{}, err
	case claims.first == nil:
		return retry("the pod's claims have just changed"), nil
	case len(claims.staying) > 0:
		return refuse("%s cannot move without %s, whose class does not have %s: %s. To move them all: kubectl berth evacuate %s. %s",
			describe(claims.moving), describe(claims.staying), v1alpha1.OnDrainParameter, v1alpha1.OnDrainMove, node.Name, howToStay(node.Name)), nil
	}
	wanted := newMove(strings.TrimPrefix(claims.moving[0], pod.Namespace+"/"), claims.first, pod)
	move, err := h.Client.Moves.Find(ctx, wanted.Name)
	if move == nil && err == nil {
		if move, err = h.Client.Moves.Create(ctx, wanted); err == nil {
			h.Log.Info("a drain moves a claim", "move", move.Name, "pod", kube.Key(pod), "node", node.Name)
		} else if apierrors.IsAlreadyExists(err) {
			move, err = wanted, nil
		}
	}
	switch {
	case err != nil:
		return answer{}, err
	case move.Status.Phase == v1alpha1.MoveFailed && move.DeletionTimestamp == nil:
		return refuse("node %s still holds %s: %s. To try again: kubectl delete volumemove %s. %s",
			node.Name, describe(claims.moving), move.Status.Message, move.Name, howToStay(node.Name)), nil
	}
	return underWay(move), nil
}

func newMove(claim string, v *v1alpha1.Volume, pod *corev1.Pod) *v1alpha1.VolumeMove {
	const longest = 40
	prefix := "drain-" + strings.TrimRight(claim[:min(len(claim), longest)], ".-") + "-"
	sum := sha256.Sum256(fmt.Append(nil, v.UID, "/", v.Spec.Epoch))
	return &v1alpha1.VolumeMove{
		ObjectMeta: metav1.ObjectMeta{
			Name:         fmt.Sprintf("%s%x", prefix, sum[:5]),
			GenerateName: prefix, // The mover deletes in time only the moves that have one.
			Annotations:  map[string]string{nodeAnnotation: pod.Spec.NodeName, podAnnotation: kube.Key(pod)},
		},
		Spec: v1alpha1.VolumeMoveSpec{ClaimNamespace: pod.Namespace, ClaimName: claim},
	}
}

// withdraw deletes a drain's move once the drain is called off, unless it is cutting over or
// committed. That cancels one that is copying, and lets the next drain try a failed one again.
func (h *hook) withdraw(ctx context.Context, name string) error {
	move := h.moves.Get(name)
	if move == nil || move.DeletionTimestamp != nil || move.Status.Phase == v1alpha1.MoveCuttingOver || move.Status.Outcome == v1alpha1.MoveCommitted {
		return nil
	}
	calledOff := func(node *corev1.Node) bool { return node != nil && (!node.Spec.Unschedulable || staying(node)) }
	if !calledOff(h.nodes.Get(move.Annotations[nodeAnnotation])) {
		return nil
	}
	if node, err := h.Client.Nodes.Find(ctx, move.Annotations[nodeAnnotation]); !calledOff(node) {
		return err
	}
	if move.Status.Outcome == "" && !move.Spec.Cancelled {
		// Unlike a deletion, this fails if the move has begun to cut over meanwhile.
		move = move.DeepCopy()
		move.Spec.Cancelled = true
		if _, err := h.Client.Moves.Update(ctx, move); err != nil {
			return kube.IgnoreNotFound(err)
		}
		h.Log.Info("a drain is called off, and so is its move", "move", name)
	}
	return h.Client.Moves.Delete(ctx, move)
}
