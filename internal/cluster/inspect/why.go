package inspect

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/dynamic-resource-allocation/resourceclaim"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/dra"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model/explain"
)

// Why explains how a pod's storage fits the cluster. If storage is not what holds
// the pod back, the summary ends with the scheduler's own reason.
func Why(ctx context.Context, client *kube.Client, devices *dra.Controller, namespace, name string) (explain.Report, error) {
	pod, err := client.Pods.In(namespace).Get(ctx, name)
	if err != nil {
		return explain.Report{}, err
	}
	if pod.Spec.NodeName != "" {
		report := explain.Report{Summary: fmt.Sprintf("%s has been given node %s, and is %s.", name, pod.Spec.NodeName, pod.Status.Phase), Nodes: []explain.Verdict{}}
		if pod.Status.Phase == corev1.PodPending {
			err = whyDevices(ctx, client, devices, pod, &report)
		}
		return report, err
	}
	cluster, err := look(ctx, client, namespace)
	if err != nil {
		return explain.Report{}, err
	}
	report := explain.Pod(pod, cluster)
	if err := whyDevices(ctx, client, devices, pod, &report); err != nil {
		return report, err
	}
	for _, c := range pod.Status.Conditions {
		if c.Type == corev1.PodScheduled && c.Message != "" && !report.Blocked {
			report.Summary += " The scheduler says: " + c.Message
		}
	}
	return report, nil
}

func look(ctx context.Context, client *kube.Client, namespace string) (explain.Cluster, error) {
	nodes, err1 := client.Nodes.List(ctx)
	storages, err2 := client.NodeStorages.Map(ctx)
	volumes, err3 := client.Volumes.Map(ctx)
	claims, err4 := client.Claims.In(namespace).Map(ctx)
	classes, err5 := client.Classes.Map(ctx)
	byNode := map[string][]*v1alpha1.Volume{}
	for _, v := range volumes {
		byNode[v.Spec.Node] = append(byNode[v.Spec.Node], v)
	}
	return explain.Cluster{
		Nodes:   func() []*corev1.Node { return nodes },
		Volumes: func() []*v1alpha1.Volume { return slices.Collect(maps.Values(volumes)) },
		Storage: lookUp(storages), VolumesOn: lookUp(byNode), Volume: lookUp(volumes), Claim: lookUp(claims), Class: lookUp(classes),
	}, cmp.Or(err1, err2, err3, err4, err5)
}

func lookUp[T any](objects map[string]T) func(string) T {
	return func(key string) T { return objects[key] }
}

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
