package podspec

import (
	"fmt"
	"hash/crc32"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model/placement"
)

// ClaimName returns the name of the claim behind one of a pod's volumes, or "" if it has none.
func ClaimName(pod *corev1.Pod, v corev1.Volume) string {
	switch {
	case v.PersistentVolumeClaim != nil:
		return v.PersistentVolumeClaim.ClaimName
	case v.Ephemeral != nil:
		return pod.Name + "-" + v.Name
	}
	return ""
}

// ClaimNames returns the names of the claims that a pod uses, ephemeral ones included, sorted and each once.
func ClaimNames(pod *corev1.Pod) (names []string) {
	for _, v := range pod.Spec.Volumes {
		if name := ClaimName(pod, v); name != "" {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// Claim is one of a pod's claims, as a control plane finds it. The zero Claim is no concern of berth's.
type Claim struct {
	Object *corev1.PersistentVolumeClaim
	Demand placement.Demand
	// Settled means that it needs no space now, as when it has a volume. Only its Demand's Pool then counts.
	Settled bool
}

// SettledClaim returns a claim that has, or is getting, a volume in that pool.
func SettledClaim(claim *corev1.PersistentVolumeClaim, pool string) Claim {
	return Claim{Object: claim, Demand: placement.Demand{Pool: pool}, Settled: true}
}

// StorageRequest returns all that a pod asks of a node's pools: its claims, which lookUp finds
// by name, its disks by limit, and the spread rule. It fails only if lookUp does.
func StorageRequest(pod *corev1.Pod, lookUp func(name string) (Claim, error)) (placement.Request, error) {
	request := placement.Request{Disks: placement.DisksByLimit(pod)}
	for _, name := range ClaimNames(pod) {
		claim, err := lookUp(name)
		if err != nil {
			return placement.Request{}, err
		}
		if claim.Object == nil {
			continue
		}
		if !claim.Settled {
			request.Claims = append(request.Claims, claim.Demand)
		}
		if value := claim.Object.Annotations[v1alpha1.SpreadAnnotation]; value != "" {
			// Short, since each disk's capacity lists the groups that are on it.
			group := fmt.Sprintf("%08x", crc32.ChecksumIEEE([]byte(pod.Namespace+"/"+pod.Name+"/"+value)))
			request.Apart = append(request.Apart, placement.Apart{Group: group, ClaimName: name, Pool: claim.Demand.Pool, Settled: claim.Settled})
		}
	}
	return request, nil
}
