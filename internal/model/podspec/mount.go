package podspec

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/utils/ptr"

	"berth.io/berth/internal/model/podspec/check"
)

func (v *validator) mounts(c *corev1.Container, path *field.Path) {
	privileged := c.SecurityContext != nil && ptr.Deref(c.SecurityContext.Privileged, false)
	mounted, targets := map[string]bool{}, map[string]bool{}
	for i, m := range c.VolumeMounts {
		at := path.Child("volumeMounts").Index(i)
		mounted[m.Name] = true
		v.volumeName(m.Name, at.Child("name"))
		v.Require(at.Child("mountPath"), m.MountPath != "", "")
		v.Unique(at.Child("mountPath"), m.MountPath, targets)
		v.Format(at.Child("subPath"), m.SubPath, isInside)
		v.Format(at.Child("subPathExpr"), m.SubPathExpr, isInside)
		v.Forbid(at.Child("subPathExpr"), m.SubPath != "" && m.SubPathExpr != "", "cannot be set together with subPath; keep one")
		check.OneOf(&v.List, at.Child("mountPropagation"), m.MountPropagation,
			corev1.MountPropagationNone, corev1.MountPropagationHostToContainer, corev1.MountPropagationBidirectional)
		propagation := ptr.Deref(m.MountPropagation, corev1.MountPropagationNone)
		v.Forbid(at.Child("mountPropagation"), propagation == corev1.MountPropagationBidirectional && !privileged,
			"only a privileged container can share its mounts; set securityContext.privileged")
		if ptr.Deref(m.RecursiveReadOnly, "") == corev1.RecursiveReadOnlyIfPossible {
			v.Forbid(at.Child("recursiveReadOnly"), !m.ReadOnly || propagation != corev1.MountPropagationNone, "needs readOnly: true, and no mountPropagation")
		}
	}
	devices := map[string]bool{}
	for i, d := range c.VolumeDevices {
		at := path.Child("volumeDevices").Index(i)
		isClaim, known := v.isClaim[d.Name]
		v.volumeName(d.Name, at.Child("name"))
		v.Unique(at.Child("name"), d.Name, devices)
		v.Forbid(at.Child("name"), known && !isClaim, "only a persistentVolumeClaim or ephemeral volume can be a device")
		v.Forbid(at.Child("name"), mounted[d.Name], "the volume is in volumeMounts too; keep one")
		v.Name(at.Child("devicePath"), d.DevicePath, hasNoBackstep)
		v.Unique(at.Child("devicePath"), d.DevicePath, targets)
	}
}

func (v *validator) volumeName(name string, path *field.Path) {
	if _, known := v.isClaim[name]; known || !v.Require(path, name != "", "") {
		return
	}
	advice := "add it to the pod's volumes"
	if n := len(v.isClaim); n > 0 && n <= 10 {
		advice += ", or use one of " + strings.Join(slices.Sorted(maps.Keys(v.isClaim)), ", ")
	}
	v.Add(field.Forbidden(path, fmt.Sprintf("the pod has no volume %q; %s", name, advice)))
}

func hasNoBackstep(path string) []string {
	if slices.Contains(strings.Split(path, "/"), "..") {
		return []string{`must not contain ".."`}
	}
	return nil
}

// isInside accepts a path that stays inside its volume.
func isInside(path string) []string {
	if strings.HasPrefix(path, "/") {
		return []string{"must be a relative path"}
	}
	return hasNoBackstep(path)
}

// isFilePath also keeps clear of the names by which a volume's files are swapped.
func isFilePath(path string) []string {
	if strings.HasPrefix(path, "..") {
		return []string{`must not begin with ".."`}
	}
	return isInside(path)
}
