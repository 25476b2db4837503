package poolspec

import (
	"regexp"

	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"berth.io/berth/api/v1alpha1"
)

const (
	defaultFillLimit = 85
	maxOvercommit    = 100
	maxStripes       = 64
)

// groupName is short enough that device-mapper can name every volume of the group.
var groupName = regexp.MustCompile(`^[a-zA-Z0-9+_][a-zA-Z0-9+_.-]{0,31}$`)

func defaultLVM(lvm *v1alpha1.LVMPool) {
	if lvm == nil || lvm.Thin == nil {
		return
	}
	if lvm.Thin.Overcommit == nil {
		lvm.Thin.Overcommit = new(resource.MustParse("1"))
	}
	if lvm.Thin.FillLimit == 0 {
		lvm.Thin.FillLimit = defaultFillLimit
	}
}

func validateLVM(spec v1alpha1.PoolSpec, parent *field.Path) (errs field.ErrorList) {
	lvm, at := spec.LVM, parent.Child("lvm")
	switch {
	case lvm.VolumeGroup == "":
		errs = validateDisks(spec.Disks, parent.Child("disks"))
	case spec.Disks != nil:
		errs = append(errs, field.Forbidden(parent.Child("disks"), "set only one of disks and lvm.volumeGroup"))
	case !groupName.MatchString(lvm.VolumeGroup):
		errs = append(errs, field.Invalid(at.Child("volumeGroup"), lvm.VolumeGroup, "must be at most 32 letters, digits, '+', '_', '.' and '-', and not start with '.' or '-'"))
	}
	switch {
	case lvm.Stripes == 0:
	case lvm.Stripes < 2 || lvm.Stripes > maxStripes:
		errs = append(errs, field.Invalid(at.Child("stripes"), lvm.Stripes, "must be from 2 to 64"))
	case lvm.Span:
		errs = append(errs, field.Forbidden(at.Child("span"), "set at most one of span and stripes"))
	}
	if lvm.Thin == nil {
		return errs
	}
	if q := lvm.Thin.Overcommit; q != nil && (q.CmpInt64(1) < 0 || q.CmpInt64(maxOvercommit) > 0) {
		errs = append(errs, field.Invalid(at.Child("thin", "overcommit"), q.String(), "must be from 1 to 100"))
	}
	if limit := lvm.Thin.FillLimit; limit < 0 || limit > 100 {
		errs = append(errs, field.Invalid(at.Child("thin", "fillLimit"), limit, "must be a percentage from 1 to 100"))
	}
	return errs
}

// sameLayout says whether volumes that were made under one would be made alike under the other.
func sameLayout(a, b v1alpha1.LVMPool) bool {
	return a.VolumeGroup == b.VolumeGroup && (a.Thin == nil) == (b.Thin == nil) && a.Stripes == b.Stripes && a.Span == b.Span
}
