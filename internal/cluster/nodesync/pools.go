package nodesync

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model"
)

func (a *adapter) nodeChanged(old, node *corev1.Node) {
	if node != nil && (old == nil || !maps.Equal(old.Labels, node.Labels)) {
		a.poolWork.Add(a.Agent.NodeID)
	}
}

// applyPools puts in force the Pools that select this node. One that the node
// refuses is reported, and keeps none of the others out.
func (a *adapter) applyPools(ctx context.Context, id string) error {
	node := a.nodes.Get(a.NodeName)
	if node == nil {
		return nil // With no labels to go by, the Pools stay as they are.
	}
	all := a.pools.List()
	wanted, problems := selecting(all, node)
	err := a.core.SetPools(ctx, wanted)
	if errors.Is(err, model.ErrInvalid) {
		var refused []string
		refused, err = a.applyEach(ctx, wanted)
		problems = append(problems, refused...)
	}
	if err != nil {
		return err
	}
	accepted := metav1.Condition{Type: v1alpha1.ConditionPoolsAccepted, Status: metav1.ConditionTrue, Reason: "Accepted"}
	if len(problems) > 0 {
		accepted.Status, accepted.Reason, accepted.Message = metav1.ConditionFalse, "Refused", strings.Join(problems, "; ")
		a.log.Warn("some Pools are not in force", "error", accepted.Message)
	}
	a.report.note(accepted)
	a.publishing.Lock()
	a.poolsDigest = digest(all)
	a.publishing.Unlock()
	a.statusWork.Add(id)
	return nil
}

// applyEach starts from those of the wanted Pools that are in force, as they are
// in force, and tries one change at a time.
func (a *adapter) applyEach(ctx context.Context, wanted []v1alpha1.Pool) (refused []string, err error) {
	inForce := slices.DeleteFunc(slices.Clone(a.core.Pools()), func(p v1alpha1.Pool) bool { return !slices.ContainsFunc(wanted, named(p.Name)) })
	if err := a.core.SetPools(ctx, inForce); err != nil {
		return nil, err
	}
	for _, p := range wanted {
		err := a.core.SetPools(ctx, append(slices.DeleteFunc(slices.Clone(a.core.Pools()), named(p.Name)), p))
		if errors.Is(err, model.ErrInvalid) {
			refused = append(refused, err.Error())
		} else if err != nil {
			return nil, err
		}
	}
	return refused, nil
}

// digest is equal on the nodes that have seen the same version of every Pool.
func digest(pools []*v1alpha1.Pool) string {
	var versions []string
	for _, p := range pools {
		versions = append(versions, fmt.Sprint(p.UID, "/", p.Generation))
	}
	slices.Sort(versions)
	sum := sha256.Sum256([]byte(strings.Join(versions, " ")))
	return hex.EncodeToString(sum[:8])
}

func named(name string) func(v1alpha1.Pool) bool {
	return func(p v1alpha1.Pool) bool { return p.Name == name }
}

// selecting returns the Pools that select the node, the oldest first.
func selecting(all []*v1alpha1.Pool, node *corev1.Node) (pools []v1alpha1.Pool, problems []string) {
	slices.SortFunc(all, func(a, b *v1alpha1.Pool) int {
		return cmp.Or(a.CreationTimestamp.Compare(b.CreationTimestamp.Time), cmp.Compare(a.Name, b.Name))
	})
	for _, p := range all {
		selector, err := metav1.LabelSelectorAsSelector(cmp.Or(p.Spec.NodeSelector, &metav1.LabelSelector{}))
		if err != nil {
			problems = append(problems, fmt.Sprintf("invalid Pool %q: spec.nodeSelector: %v", p.Name, err))
		} else if selector.Matches(labels.Set(node.Labels)) {
			pools = append(pools, *p)
		}
	}
	return pools, problems
}
