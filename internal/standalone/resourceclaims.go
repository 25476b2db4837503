package standalone

import (
	"context"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model/allocator"
	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/standalone/store"
)

func (c *cluster) ResourceClaim(_ context.Context, namespace, name string) (*resourceapi.ResourceClaim, error) {
	return get[*resourceapi.ResourceClaim](c, namespace, name)
}

// resourceClaimName is the claim behind one of a pod's references. One from a
// template is named by the pod's UID too, so a pod's successor gets its own.
func resourceClaimName(pod *corev1.Pod, reference corev1.PodResourceClaim) string {
	if reference.ResourceClaimName != nil {
		return *reference.ResourceClaimName
	}
	suffix, _, _ := strings.Cut(string(pod.UID), "-")
	return strings.TrimSuffix(pod.Name+"-"+reference.Name+"-"+suffix, "-")
}

// withClaimNames returns the pod with the status from which a kubelet learns its claims' names.
func withClaimNames(pod *corev1.Pod) *corev1.Pod {
	if len(pod.Spec.ResourceClaims) == 0 {
		return pod
	}
	named := *pod
	named.Status.ResourceClaimStatuses = nil
	for _, reference := range pod.Spec.ResourceClaims {
		if reference.ResourceClaimTemplateName != nil {
			named.Status.ResourceClaimStatuses = append(named.Status.ResourceClaimStatuses,
				corev1.PodResourceClaimStatus{Name: reference.Name, ResourceClaimName: new(resourceClaimName(pod, reference))})
		}
	}
	return &named
}

// resourceClaimsOf returns copies of a pod's claims, each once. It makes those
// that templates describe and objects lacks.
func resourceClaimsOf(pod *corev1.Pod, objects store.Objects) (claims []*resourceapi.ResourceClaim, _ error) {
	for _, reference := range pod.Spec.ResourceClaims {
		name := resourceClaimName(pod, reference)
		claim, exists := store.Get[*resourceapi.ResourceClaim](objects, pod.Namespace, name)
		switch {
		case slices.ContainsFunc(claims, func(c *resourceapi.ResourceClaim) bool { return c.Name == name }):
			continue
		case exists && (claim.OwnerReferences != nil || reference.ResourceClaimName == nil) && !metav1.IsControlledBy(claim, pod):
			return nil, fmt.Errorf("ResourceClaim %q was not made for this pod", name)
		case !exists && reference.ResourceClaimName != nil:
			return nil, fmt.Errorf("ResourceClaim %q does not exist", name)
		case !exists:
			template, ok := store.Get[*resourceapi.ResourceClaimTemplate](objects, pod.Namespace, *reference.ResourceClaimTemplateName)
			if !ok {
				return nil, fmt.Errorf("ResourceClaimTemplate %q does not exist", *reference.ResourceClaimTemplateName)
			}
			claim = newResourceClaim(pod, name, template.Spec.Labels, template.Spec.Spec)
		}
		claims = append(claims, claim.DeepCopy())
	}
	extended, err := extendedClaimOf(pod, objects)
	if extended != nil {
		claims = append(claims, extended)
	}
	return claims, err
}

// newResourceClaim makes a claim that lives and dies with a pod.
func newResourceClaim(pod *corev1.Pod, name string, labels map[string]string, spec resourceapi.ResourceClaimSpec) *resourceapi.ResourceClaim {
	owner := metav1.NewControllerRef(pod, corev1.SchemeGroupVersion.WithKind("Pod"))
	return stamp(&resourceapi.ResourceClaim{
		TypeMeta:   metav1.TypeMeta{APIVersion: resourceapi.SchemeGroupVersion.String(), Kind: "ResourceClaim"},
		ObjectMeta: metav1.ObjectMeta{Namespace: pod.Namespace, Name: name, Labels: labels, OwnerReferences: []metav1.OwnerReference{*owner}},
		Spec:       spec,
	})
}

// consumers returns the pods that may be using a ResourceClaim.
func (n *Node) consumers(objects store.Objects) []*corev1.Pod {
	leaving, _ := n.cluster.departures()
	pods := slices.Concat(slices.DeleteFunc(store.List[*corev1.Pod](objects), podspec.Ended), leaving, n.dormant)
	// One that has just been deleted is not leaving yet.
	for _, pod := range n.given {
		if stored, ok := store.Get[*corev1.Pod](objects, pod.Namespace, pod.Name); !ok || stored.UID != pod.UID {
			pods = append(pods, pod)
		}
	}
	return pods
}

// reservedFor returns those of a claim's reservations that are for one of the pods.
func reservedFor(claim *resourceapi.ResourceClaim, pods []*corev1.Pod) []resourceapi.ResourceClaimConsumerReference {
	return slices.DeleteFunc(slices.Clone(claim.Status.ReservedFor), func(consumer resourceapi.ResourceClaimConsumerReference) bool {
		return !slices.ContainsFunc(pods, func(pod *corev1.Pod) bool { return pod.UID == consumer.UID })
	})
}

// releaseResourceClaims deallocates the claims whose pods have all gone, and deletes
// those that were made for one. An immediate claim stays allocated.
func (n *Node) releaseResourceClaims() error {
	defer n.setAllocated()
	return n.store.Edit(func(objects store.Objects) {
		claims := store.List[*resourceapi.ResourceClaim](objects)
		if len(claims) == 0 {
			return
		}
		pods := n.consumers(objects)
		for _, old := range claims {
			claim := *old
			if claim.Status.ReservedFor = reservedFor(old, pods); len(claim.Status.ReservedFor) == 0 && !allocator.Immediate(old) {
				claim.Status = resourceapi.ResourceClaimStatus{}
			}
			if len(claim.Status.ReservedFor) == 0 && claim.OwnerReferences != nil {
				objects.Delete(manifest.KeyOf(old))
			} else if !equality.Semantic.DeepEqual(claim.Status, old.Status) {
				objects.Put(&claim)
			}
		}
	})
}

// checkUnreserved refuses the deletion of a ResourceClaim that a pod uses, unless the pod goes too.
func checkUnreserved(before, after store.Objects) error {
	pods := slices.DeleteFunc(store.List[*corev1.Pod](after), func(pod *corev1.Pod) bool {
		owner := metav1.GetControllerOfNoCopy(pod)
		return podspec.Ended(pod) || owner != nil && after.At(manifest.Key{Kind: owner.Kind, Namespace: pod.Namespace, Name: owner.Name}) == nil
	})
	for _, claim := range store.List[*resourceapi.ResourceClaim](before) {
		if users := reservedFor(claim, pods); len(users) > 0 && after.At(manifest.KeyOf(claim)) == nil {
			return fmt.Errorf("pod %s uses ResourceClaim %s; delete the pod, or its workload, first", users[0].Name, claim.Name)
		}
	}
	return nil
}

// setAllocated keeps the other doors from the disks that claims have been allocated.
func (n *Node) setAllocated() {
	var names []string
	for _, claim := range store.List[*resourceapi.ResourceClaim](n.store.Snapshot()) {
		for _, result := range allocator.Results(claim) {
			if result.Driver == v1alpha1.DRADriverName {
				names = append(names, result.Device)
			}
		}
	}
	n.agent.Disks.SetAllocated(names)
}
