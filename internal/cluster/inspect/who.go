package inspect

import (
	"cmp"
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model/podspec"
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
	disks, err4 := Disks(ctx, client, "")
	resourceClaims, err5 := client.ResourceClaims.List(ctx)
	if err := cmp.Or(err1, err2, err3, err4, err5); err != nil {
		return nil, err
	}
	paths, byUID := map[string]string{}, map[types.UID]*corev1.Pod{}
	for _, d := range disks {
		paths[d.Volume] = d.Path
	}
	for _, pod := range pods {
		if byUID[pod.UID] = pod; pod.Spec.NodeName == "" || podspec.Ended(pod) {
			continue
		}
		for _, name := range podspec.ClaimNames(pod) {
			if claim := claims[pod.Namespace+"/"+name]; claim != nil && volumes[claim.Spec.VolumeName] != nil {
				v := volumes[claim.Spec.VolumeName]
				holdings = append(holdings, Holding{pod.Spec.NodeName, pod.Namespace, pod.Name, "claim/" + name, v.Name, v.Status.Disk, paths[v.Name]})
			}
		}
		if slices.ContainsFunc(slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers), hasFuse) {
			holdings = append(holdings, Holding{Node: pod.Spec.NodeName, Namespace: pod.Namespace, Pod: pod.Name, Resource: v1alpha1.FuseResource, Path: "/dev/fuse"})
		}
	}
	for _, d := range disks {
		h := Holding{Node: d.Node, Pod: string(d.HolderUID), Resource: v1alpha1.DiskResourcePrefix + d.Pool, Disk: d.ID, Path: d.Path}
		if pod := byUID[d.HolderUID]; pod != nil {
			h.Node, h.Namespace, h.Pod = pod.Spec.NodeName, pod.Namespace, pod.Name
		}
		if d.Door == v1alpha1.DoorDRA {
			holdings = append(holdings, byResourceClaim(h, d.HolderUID, resourceClaims)...)
		} else if d.HolderUID != "" {
			holdings = append(holdings, h)
		}
	}
	slices.SortStableFunc(holdings, func(a, b Holding) int {
		return cmp.Or(cmp.Compare(a.Node, b.Node), cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Pod, b.Pod))
	})
	return holdings, nil
}

// byResourceClaim returns a disk's holding for each pod of the claim that has it, or one with no pod.
func byResourceClaim(h Holding, uid types.UID, claims []*resourceapi.ResourceClaim) (all []Holding) {
	h.Pod, h.Resource = "", "resourceclaim/"+string(uid)
	if i := slices.IndexFunc(claims, func(c *resourceapi.ResourceClaim) bool { return c.UID == uid }); i >= 0 {
		h.Namespace, h.Resource = claims[i].Namespace, "resourceclaim/"+claims[i].Name
		for _, user := range claims[i].Status.ReservedFor {
			if user.Resource == "pods" {
				h.Pod = user.Name
				all = append(all, h)
			}
		}
	}
	if len(all) == 0 {
		return []Holding{h}
	}
	return all
}

func hasFuse(c corev1.Container) bool {
	limit := c.Resources.Limits[v1alpha1.FuseResource]
	return limit.Sign() > 0
}
