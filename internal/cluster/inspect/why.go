package inspect

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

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
	var (
		nodes    []*corev1.Node
		storages map[string]*v1alpha1.NodeStorage
		volumes  map[string]*v1alpha1.Volume
		claims   map[string]*corev1.PersistentVolumeClaim
		classes  map[string]*storagev1.StorageClass
	)
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() (err error) { nodes, err = client.Nodes.List(ctx); return err })
	group.Go(func() (err error) { storages, err = client.NodeStorages.Map(ctx); return err })
	group.Go(func() (err error) { volumes, err = client.Volumes.Map(ctx); return err })
	group.Go(func() (err error) { claims, err = client.Claims.In(namespace).Map(ctx); return err })
	group.Go(func() (err error) { classes, err = client.Classes.Map(ctx); return err })
	err := group.Wait()
	byNode := map[string][]*v1alpha1.Volume{}
	for _, v := range volumes {
		byNode[v.Spec.Node] = append(byNode[v.Spec.Node], v)
	}
	return explain.Cluster{
		Nodes:   func() []*corev1.Node { return nodes },
		Volumes: func() []*v1alpha1.Volume { return slices.Collect(maps.Values(volumes)) },
		Storage: lookUp(storages), VolumesOn: lookUp(byNode), Volume: lookUp(volumes), Claim: lookUp(claims), Class: lookUp(classes),
	}, err
}

func lookUp[T any](objects map[string]T) func(string) T {
	return func(key string) T { return objects[key] }
}
