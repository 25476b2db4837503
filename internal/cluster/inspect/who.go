package inspect

import (
	"cmp"
	"context"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/model/usage"
)

// Holding is one thing of berth's that a pod has.
type Holding struct {
	Node      string `json:"node"`
	Namespace string `json:"namespace,omitempty"`
	// Pod is a UID if the pod has been deleted, and its node has not let go yet.
	Pod string `json:"pod"`
	// Resource is "claim/NAME", "resourceclaim/NAME", or the name of a resource limit.
	Resource string `json:"resource"`
	Volume   string `json:"volume,omitempty"`
	// Disk is the identity of a whole disk, and Path its device.
	Disk string `json:"disk,omitempty"`
	Path string `json:"path,omitempty"`
}

// Who lists the volumes, whole disks and shares of FUSE that the cluster's pods hold.
func Who(ctx context.Context, client *kube.Client) (holdings []Holding, _ error) {
	pods, err1 := client.Pods.List(ctx)
	claims, err2 := client.Claims.Map(ctx)
	volumes, err3 := client.Volumes.Map(ctx)
	storages, err4 := client.NodeStorages.List(ctx)
	resourceClaims, err5 := client.ResourceClaims.List(ctx)
	if err := cmp.Or(err1, err2, err3, err4, err5); err != nil {
		return nil, err
	}
	nodes := map[string]usage.Facts{}
	for _, storage := range storages {
		var facts usage.Facts
		for _, d := range storage.Status.Disks {
			facts.Disks = append(facts.Disks, model.Disk{ID: model.DiskID(d.ID), Path: d.Path, Pool: d.Pool, Owner: model.Owner{Door: d.Door, UID: d.HolderUID}})
		}
		nodes[cmp.Or(storage.Status.NodeName, storage.Name)] = facts
	}
	for _, pod := range pods {
		facts := nodes[pod.Spec.NodeName]
		facts.Pods = append(facts.Pods, pod)
		for _, name := range podspec.ClaimNames(pod) {
			if claim := claims[pod.Namespace+"/"+name]; claim != nil && volumes[claim.Spec.VolumeName] != nil {
				v := model.VolumeOf(volumes[claim.Spec.VolumeName])
				v.ClaimNamespace, v.ClaimName = claim.Namespace, claim.Name // The Volume may not have followed yet.
				facts.Volumes = append(facts.Volumes, v)
			}
		}
		nodes[pod.Spec.NodeName] = facts
	}
	delete(nodes, "")
	for _, node := range slices.Sorted(maps.Keys(nodes)) {
		facts := nodes[node]
		facts.ResourceClaims = resourceClaims
		holdings = append(holdings, byPod(node, facts)...)
	}
	return holdings, nil
}

// byPod lists a node's holdings by pod, since the API server does not say which container has a device.
func byPod(node string, facts usage.Facts) (rows []Holding) {
	for _, h := range facts.Join() {
		row := Holding{Node: node, Namespace: h.Namespace, Pod: cmp.Or(h.Pod, string(h.PodUID)), Resource: h.Resource, Disk: string(h.Disk), Path: h.Path}
		switch h.Kind {
		case usage.Claim:
			row.Resource, row.Volume = "claim/"+h.Resource, h.IDs[0]
		case usage.ResourceClaim:
			row.Resource = "resourceclaim/" + h.Resource
		}
		if (h.Kind != usage.Claim || h.Pod != "") && !slices.Contains(rows, row) {
			rows = append(rows, row)
		}
	}
	for _, pod := range facts.Pods {
		if !podspec.Ended(pod) && slices.ContainsFunc(slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers), hasFuse) {
			rows = append(rows, Holding{Node: node, Namespace: pod.Namespace, Pod: pod.Name, Resource: v1alpha1.FuseResource, Path: "/dev/fuse"})
		}
	}
	slices.SortStableFunc(rows, func(a, b Holding) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Pod, b.Pod))
	})
	return rows
}

func hasFuse(c corev1.Container) bool {
	limit := c.Resources.Limits[v1alpha1.FuseResource]
	return limit.Sign() > 0
}
