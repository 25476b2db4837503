package inspect

import (
	"context"
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/dynamic-resource-allocation/resourceclaim"

	"berth.io/berth/dra"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model/explain"
)

// whyDevices adds to a report why nodes cannot give a pod its ResourceClaims. For
// a pod that has a node, it asks only about that one.
func whyDevices(ctx context.Context, client *kube.Client, devices *dra.Controller, pod *corev1.Pod, report *explain.Report) error {
	var claims []*dra.ClaimAllocation
	for _, name := range slices.Sorted(maps.Keys(maps.Collect(resourceclaim.PodClaims(pod)))) {
		claim, err := client.ResourceClaims.In(pod.Namespace).Find(ctx, name)
		if err != nil {
			return err
		}
		if claim == nil {
			report.Summary += fmt.Sprintf(" There is no ResourceClaim %q.", name)
			return nil
		}
		claims = append(claims, &dra.ClaimAllocation{Claim: claim})
	}
	if len(claims) == 0 {
		return nil
	}
	nodes := []string{pod.Spec.NodeName}
	if pod.Spec.NodeName == "" {
		all, err := client.Nodes.Map(ctx)
		if err != nil {
			return err
		}
		nodes = slices.Sorted(maps.Keys(all))
	}
	if len(report.Nodes) == 0 && pod.Spec.NodeName == "" && !report.Blocked {
		report.Summary = pod.Name + " needs devices."
	}
	if err := devices.UnsuitableNodes(ctx, pod, claims, nodes); err != nil {
		report.Summary, report.Blocked = fmt.Sprintf("%s Its ResourceClaims cannot be allocated: %v.", report.Summary, err), true
		return nil
	}
	report.Summary += fmt.Sprintf(" Nodes that can give it its ResourceClaims: %d of %d.", len(nodes)-len(claims[0].UnsuitableNodes), len(nodes))
	for _, node := range nodes {
		i := slices.IndexFunc(report.Nodes, func(v explain.Verdict) bool { return v.Node == node })
		if i < 0 {
			i, report.Nodes = len(report.Nodes), append(report.Nodes, explain.Verdict{Node: node, Fits: true})
		}
		if verdict, reason := &report.Nodes[i], claims[0].Reasons[node]; reason != "" && verdict.Fits {
			verdict.Fits, verdict.Reason = false, reason
		} else if reason != "" {
			verdict.Notes = append(verdict.Notes, reason)
		}
	}
	report.Blocked = report.Blocked || !slices.ContainsFunc(report.Nodes, func(v explain.Verdict) bool { return v.Fits })
	return nil
}
