package controller

import (
	"cmp"
	"context"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/utils/ptr"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model/nodecapacity"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/model/podspec"
)

// selectedNode is the annotation in which a scheduler names the node for a claim.
const selectedNode = "volume.kubernetes.io/selected-node"

// cachePatience is how long a claim waits for the cache to show its pod's other claims.
const cachePatience = 2 * time.Second

// claimOf returns the claim that a demand names, or nil if it names none. One
// that has been deleted is an error, on which the provisioner gives up.
func (c *controller) claimOf(ctx context.Context, d placement.Demand) (*corev1.PersistentVolumeClaim, error) {
	if d.ClaimName == "" || d.Snapshot {
		return nil, nil
	}
	if claim := c.claims.Get(d.ClaimNamespace + "/" + d.ClaimName); claim != nil && nodecapacity.VolumeName(claim) == d.Name {
		return claim, nil
	}
	claim, err := c.Client.Claims.In(d.ClaimNamespace).Find(ctx, d.ClaimName)
	if err == nil && (claim == nil || nodecapacity.VolumeName(claim) != d.Name) {
		return nil, status.Errorf(codes.FailedPrecondition, "the claim %s/%s for volume %q no longer exists", d.ClaimNamespace, d.ClaimName, d.Name)
	}
	return claim, err
}

// awaitPod gives the caches a moment to show the pod for which a scheduler chose
// a claim's node, and that pod's claims. A person may also choose one, with no pod.
func (c *controller) awaitPod(ctx context.Context, claim *corev1.PersistentVolumeClaim) {
	if class := c.classOf(claim); class != nil && !waitsForPod(class) {
		return
	}
	complete := func(pod *corev1.Pod) bool {
		return !slices.ContainsFunc(claimKeys(pod), func(key string) bool { return c.claims.Get(key) == nil })
	}
	_ = wait.PollUntilContextTimeout(ctx, cachePatience/100, cachePatience, true, func(context.Context) (bool, error) { // There may be no pod.
		return slices.ContainsFunc(c.pods.Indexed(kube.Key(claim)), complete), nil
	})
}

// groups returns, for each waiting pod that uses the demand's claim, the demand
// and those of the pod's other claims that have no Volume yet. A scheduler marks
// a pod's claims one by one, so the pod that it is placing on this node is the
// one with the fewest unmarked, and comes first.
func (c *caches) groups(demand placement.Demand, id string) (groups []group) {
	if class := c.classes.Get(demand.Class); class != nil && waitsForPod(class) {
		for _, pod := range c.pods.Indexed(demand.ClaimNamespace + "/" + demand.ClaimName) {
			groups = append(groups, c.groupOf(pod, demand, id))
		}
	}
	slices.SortFunc(groups, func(a, b group) int { return cmp.Or(cmp.Compare(a.unmarked, b.unmarked), cmp.Compare(a.pod, b.pod)) })
	if len(groups) == 0 {
		return []group{{Request: placement.Request{Claims: []placement.Demand{demand}}}}
	}
	return groups
}

// group is the claims of one pod that are admitted together.
type group struct {
	placement.Request
	pod string
	// unmarked counts the claims for which no node has been chosen yet.
	unmarked int
	// torn means that another of the claims has a Volume whose group was never
	// written in full. Its agent is about to refuse it.
	torn bool
}

func (c *caches) groupOf(pod *corev1.Pod, demand placement.Demand, id string) group {
	g := group{pod: pod.Name}
	request, _ := podspec.StorageRequest(pod, func(name string) (podspec.Claim, error) {
		claim := c.claims.Get(pod.Namespace + "/" + name)
		if claim == nil || c.classOf(claim) == nil {
			return podspec.Claim{}, nil
		}
		class, node := c.classOf(claim), c.nodes.Get(claim.Annotations[selectedNode])
		d, invalid := placement.FromClaim(claim, class, nil)
		if invalid != nil {
			return podspec.Claim{}, nil // Its own provisioning reports that.
		}
		v := c.volumes.Get(d.Name)
		g.torn = g.torn || c.torn(v)
		if d.Name == demand.Name {
			return podspec.Claim{Object: claim, Demand: demand}, nil
		}
		// Only the provisioner knows what a copy is to be made from.
		settled := claim.Spec.VolumeName != "" || v != nil && !spent(v) ||
			nodecapacity.IsCopy(claim) || !waitsForPod(class) || node != nil && nodecapacity.NodeID(node) != id
		if !settled && node == nil {
			g.unmarked++
		}
		return podspec.Claim{Object: claim, Demand: d, Settled: settled}, nil
	})
	// The cache may lack the demand's own claim. Disks by limit are the scheduler's to count.
	others := slices.DeleteFunc(request.Claims, func(d placement.Demand) bool { return d.Name == demand.Name })
	g.Claims, g.Apart = slices.Insert(others, 0, demand), request.Apart
	return g
}

// spent says whether a Volume holds nothing and never will, so that another may take its name.
func spent(v *v1alpha1.Volume) bool {
	return v.Status.Phase == v1alpha1.VolumeRefused || v.Status.Phase == v1alpha1.VolumeErased
}

func (c *caches) torn(v *v1alpha1.Volume) bool {
	return v != nil && v.Spec.Group != nil && v.Status.Phase == "" && len(c.volumes.Indexed(groupKey(v.Spec.Group))) < v.Spec.Group.Size
}

func (c *caches) classOf(claim *corev1.PersistentVolumeClaim) *storagev1.StorageClass {
	return c.classes.Get(ptr.Deref(claim.Spec.StorageClassName, ""))
}

func waitsForPod(class *storagev1.StorageClass) bool {
	return ptr.Deref(class.VolumeBindingMode, "") == storagev1.VolumeBindingWaitForFirstConsumer
}
