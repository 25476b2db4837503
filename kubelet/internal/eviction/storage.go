package eviction

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	resourcehelper "k8s.io/component-helpers/resource"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model/podspec"
)

// Amount is what files take up.
type Amount struct{ Bytes, Inodes int64 }

// Plus returns the sum.
func (a Amount) Plus(b Amount) Amount { return Amount{a.Bytes + b.Bytes, a.Inodes + b.Inodes} }

func (a Amount) of(r resource) int64 {
	if r == inodes {
		return a.Inodes
	}
	return a.Bytes
}

func sum(amounts map[string]Amount) (total Amount) {
	for _, a := range amounts {
		total = total.Plus(a)
	}
	return total
}

// Storage is a pod's ephemeral storage, all of which evicting it frees. Claims are no part of it.
type Storage struct {
	// EmptyDirs is by volume, and has only those on disk.
	EmptyDirs map[string]Amount
	// Logs and Layers are by container. A layer is what its present run wrote over its image.
	Logs, Layers map[string]Amount
	// DeadLayers are those of runs that have exited, which count against no limit.
	DeadLayers Amount
}

// written returns how much of the signal's resource the pod's files take, without its logs.
func (s Storage) written(on signal) (amount int64) {
	if on.files {
		amount += sum(s.EmptyDirs).of(on.resource)
	}
	if on.layers {
		amount += sum(s.Layers).Plus(s.DeadLayers).of(on.resource)
	}
	return amount
}

func (s Storage) held(on signal) int64 {
	if on.logs {
		return s.written(on) + sum(s.Logs).of(on.resource)
	}
	return s.written(on)
}

// limited reports whether the pod has a limit that excess checks.
func limited(pod *corev1.Pod) bool {
	for c := range podspec.Containers(&pod.Spec, nil) {
		if !c.Resources.Limits.StorageEphemeral().IsZero() {
			return true
		}
	}
	return slices.ContainsFunc(pod.Spec.Volumes, func(v corev1.Volume) bool { return sizeLimit(v) > 0 })
}

// sizeLimit is 0 unless the volume is an emptyDir on disk. The kernel limits one in memory.
func sizeLimit(v corev1.Volume) int64 {
	if dir := v.EmptyDir; dir != nil && dir.Medium == corev1.StorageMediumDefault && dir.SizeLimit != nil {
		return dir.SizeLimit.Value()
	}
	return 0
}

// excess says which of its own limits a pod is over, or returns "". As upstream,
// the pod's limit is the sum of those that its containers set.
func excess(pod *corev1.Pod, s Storage) string {
	for _, v := range pod.Spec.Volumes {
		if used, limit := s.EmptyDirs[v.Name].Bytes, sizeLimit(v); limit > 0 && used > limit {
			return fmt.Sprintf("emptyDir %q holds %s, over its sizeLimit of %s", v.Name, units.Bytes(used), units.Bytes(limit))
		}
	}
	for c := range podspec.Containers(&pod.Spec, nil) {
		used, limit := s.Layers[c.Name].Bytes+s.Logs[c.Name].Bytes, c.Resources.Limits.StorageEphemeral().Value()
		if limit > 0 && used > limit {
			return fmt.Sprintf("container %s has written %s of files and logs, over its ephemeral-storage limit of %s", c.Name, units.Bytes(used), units.Bytes(limit))
		}
	}
	limits := resourcehelper.PodLimits(pod, resourcehelper.PodResourcesOptions{})
	used, limit := sum(s.EmptyDirs).Bytes+sum(s.Logs).Bytes+sum(s.Layers).Bytes, limits.StorageEphemeral().Value()
	if limit > 0 && used > limit {
		return fmt.Sprintf("the pod's emptyDirs, files and logs take %s, over its containers' ephemeral-storage limits of %s", units.Bytes(used), units.Bytes(limit))
	}
	return ""
}
