package volume

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	resourcehelper "k8s.io/component-helpers/resource"
	"k8s.io/utils/ptr"

	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/model/allocatable"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/kubelet/internal/atomicdir"
	"berth.io/berth/kubelet/internal/mounts"
)

// localDir is a volume that lives and dies with the pod's directory.
type localDir struct {
	path      string
	inMemory  bool
	sizeLimit *resource.Quantity
	// hugePages, if set, is the resource that holds it, in place of plain memory.
	hugePages corev1.ResourceName
	// projected volumes hold files made from objects, and are read-only to containers.
	projected bool
}

func (m *Manager) localDir(pod *corev1.Pod, v *corev1.Volume) (localDir, error) {
	dir, kind := localDir{inMemory: true, projected: true}, ""
	switch {
	case v.EmptyDir != nil:
		medium := v.EmptyDir.Medium
		pages, err := podspec.HugePagesOf(&pod.Spec, medium)
		if err != nil {
			return localDir{}, err
		}
		if medium != corev1.StorageMediumDefault && medium != corev1.StorageMediumMemory && pages == "" {
			return localDir{}, fmt.Errorf("emptyDir.medium %q is not supported", medium)
		}
		dir, kind = localDir{inMemory: medium != corev1.StorageMediumDefault, sizeLimit: v.EmptyDir.SizeLimit, hugePages: pages}, "empty-dir"
	case v.ConfigMap != nil:
		dir.inMemory, kind = false, "configmap"
	case v.Secret != nil:
		kind = "secret"
	case v.DownwardAPI != nil:
		kind = "downward-api"
	case v.Projected != nil:
		kind = "projected"
	default:
		return localDir{}, errUnsupported
	}
	dir.path = filepath.Join(m.PodDir(pod.UID), volumesDir, "kubernetes.io~"+kind, v.Name)
	return dir, checkName("name", v.Name)
}

// exists reports whether makeDir has finished, and its work is still there.
func (d localDir) exists() (bool, error) {
	// What a container has mounted on the directory may be dead or hung, so it is not looked at.
	if mounted, err := mounts.IsMounted(d.path); mounted || d.inMemory || err != nil {
		return mounted, err
	}
	_, err := os.Lstat(d.path)
	return err == nil, files.IgnoreMissing(err)
}

func (d localDir) ready() (bool, error) {
	exists, err := d.exists()
	return exists && (!d.projected || atomicdir.Written(d.path)), err
}

// makeDir makes the directory appear with its final group and mode, so that a
// crash cannot leave it half made.
func (m *Manager) makeDir(pod *corev1.Pod, dir localDir) error {
	if exists, err := dir.exists(); exists || err != nil {
		return err
	}
	mode, group := uint32(0o777), fsGroup(pod)
	if group != nil {
		mode |= unix.S_ISGID
	}
	if dir.inMemory {
		if err := os.MkdirAll(dir.path, 0o750); err != nil {
			return err
		}
		if dir.hugePages != "" {
			requested := allocatable.Requests(pod)[dir.hugePages]
			if limit := dir.sizeLimit; limit != nil && limit.Sign() > 0 && limit.Cmp(requested) < 0 {
				requested = *limit
			}
			return mounts.Hugetlbfs(dir.path, allocatable.PageSize(dir.hugePages), requested.Value(), mode, group)
		}
		return mounts.Tmpfs(dir.path, memorySize(pod, dir.sizeLimit, m.config.Allocatable), mode|unix.S_ISVTX, group)
	}
	draft := dir.path + ".new" // A volume's name has no dot.
	if err := os.MkdirAll(draft, 0o750); err != nil {
		return err
	}
	if group != nil {
		if err := os.Lchown(draft, -1, int(*group)); err != nil {
			return err
		}
	}
	if err := unix.Chmod(draft, mode); err != nil {
		return fmt.Errorf("chmod %s: %w", draft, err)
	}
	return os.Rename(draft, dir.path)
}

func fsGroup(pod *corev1.Pod) *int64 {
	return ptr.Deref(pod.Spec.SecurityContext, corev1.PodSecurityContext{}).FSGroup
}

// memorySize is the least of the volume's, the pod's and the node's limits, or 0 if there is none.
func memorySize(pod *corev1.Pod, sizeLimit *resource.Quantity, allocatable corev1.ResourceList) (size int64) {
	for _, limit := range []*resource.Quantity{sizeLimit, podMemoryLimit(pod), allocatable.Memory()} {
		if limit != nil && limit.Value() > 0 && (size == 0 || limit.Value() < size) {
			size = limit.Value()
		}
	}
	return size
}

func podMemoryLimit(pod *corev1.Pod) *resource.Quantity {
	if whole := pod.Spec.Resources; whole != nil && !whole.Limits.Memory().IsZero() {
		return whole.Limits.Memory()
	}
	unlimited := func(c corev1.Container) bool { return c.Resources.Limits.Memory().IsZero() }
	if slices.ContainsFunc(pod.Spec.Containers, unlimited) || slices.ContainsFunc(pod.Spec.InitContainers, unlimited) {
		return nil
	}
	limits := resourcehelper.PodLimits(pod, resourcehelper.PodResourcesOptions{})
	return limits.Memory()
}
