package usage

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/podspec"
)

func (f Facts) byClaim() (all []Holding) {
	paths := map[model.DiskID]string{}
	for _, d := range f.Disks {
		paths[d.ID] = d.Path
	}
	users := claimUsers(f.Pods)
	for _, v := range f.Volumes {
		if v.IsSnapshot() {
			continue
		}
		holders := users[types.NamespacedName{Namespace: v.ClaimNamespace, Name: v.ClaimName}]
		if len(holders) == 0 {
			holders = []Holder{{Namespace: v.ClaimNamespace}}
		}
		for _, holder := range holders {
			disk := model.DiskID(v.Disk)
			all = append(all, Holding{
				Holder: holder, Kind: Claim, Resource: v.ClaimName, IDs: []string{v.Name},
				Disk: disk, Path: paths[disk], Pool: v.Pool, SizeBytes: v.SizeBytes,
			})
		}
	}
	return all
}

// claimUsers returns the containers that use each claim, of the pods that have not ended.
func claimUsers(pods []*corev1.Pod) map[types.NamespacedName][]Holder {
	users := map[types.NamespacedName][]Holder{}
	for _, pod := range pods {
		if podspec.Ended(pod) {
			continue
		}
		for _, volume := range pod.Spec.Volumes {
			claim := types.NamespacedName{Namespace: pod.Namespace, Name: podspec.ClaimName(pod, volume)}
			if claim.Name == "" {
				continue
			}
			for _, container := range containersWith(pod, volume.Name) {
				if holder := (Holder{pod.Namespace, pod.Name, container}); !slices.Contains(users[claim], holder) {
					users[claim] = append(users[claim], holder)
				}
			}
		}
	}
	return users
}

// containersWith names the containers that have a volume. Init containers count
// only if they are sidecars, and if none is left the pod itself holds it.
func containersWith(pod *corev1.Pod, volume string) (names []string) {
	for _, c := range podspec.LongRunning(pod) {
		if slices.ContainsFunc(c.VolumeMounts, func(m corev1.VolumeMount) bool { return m.Name == volume }) ||
			slices.ContainsFunc(c.VolumeDevices, func(d corev1.VolumeDevice) bool { return d.Name == volume }) {
			names = append(names, c.Name)
		}
	}
	if len(names) == 0 {
		return []string{""}
	}
	return names
}
