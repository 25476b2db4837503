// Package poolspec defaults and validates Pools. It judges a Pool's text alone,
// and never looks at a machine.
package poolspec

import (
	"path"
	"regexp"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/api/resource"
	metavalidation "k8s.io/apimachinery/pkg/apis/meta/v1/validation"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"berth.io/berth/api/v1alpha1"
)

const (
	oneKind  = "set exactly one of file, whole and lvm"
	maxPaths = 1024
	// maxPathBytes leaves enough of PATH_MAX for a volume's file name.
	maxPathBytes = 3072
)

// Default fills in what a Pool leaves unset.
func Default(p *v1alpha1.Pool) {
	defaultLVM(p.Spec.LVM)
	if whole := p.Spec.Whole; whole != nil && len(whole.Via) == 0 {
		whole.Via = []v1alpha1.Door{v1alpha1.DoorCSI}
	}
}

// Validate returns all that is wrong with a Pool, defaulted or not.
func Validate(p *v1alpha1.Pool) (errs field.ErrorList) {
	// The name ends a resource name, which holds 63 characters.
	name := field.NewPath("metadata", "name")
	if p.Name == "" {
		errs = append(errs, field.Required(name, "a StorageClass names the Pool by it"))
	} else {
		for _, problem := range validation.IsDNS1123Label(p.Name) {
			errs = append(errs, field.Invalid(name, p.Name, problem))
		}
	}
	spec := field.NewPath("spec")
	errs = append(errs, metavalidation.ValidateLabelSelector(p.Spec.NodeSelector, metavalidation.LabelSelectorValidationOptions{}, spec.Child("nodeSelector"))...)
	switch file, whole := p.Spec.File, p.Spec.Whole; {
	case file == nil && whole == nil && p.Spec.LVM == nil:
		errs = append(errs, field.Required(spec, oneKind))
	case file != nil && whole != nil:
		errs = append(errs, field.Forbidden(spec.Child("whole"), oneKind))
	case p.Spec.LVM != nil && (file != nil || whole != nil):
		errs = append(errs, field.Forbidden(spec.Child("lvm"), oneKind))
	case p.Spec.LVM != nil:
		errs = append(errs, validateLVM(p.Spec, spec)...)
	case file != nil:
		if p.Spec.Disks != nil {
			errs = append(errs, field.Forbidden(spec.Child("disks"), "a file pool uses a directory, not disks"))
		}
		errs = append(errs, validatePath(file.Directory, spec.Child("file", "directory"))...)
		errs = append(errs, validateSize(file.Size, spec.Child("file", "size"))...)
		if file.Reserve != nil && file.Reserve.Sign() < 0 {
			errs = append(errs, field.Invalid(spec.Child("file", "reserve"), file.Reserve.String(), "must not be negative"))
		}
	default:
		errs = append(errs, validateDisks(p.Spec.Disks, spec.Child("disks"))...)
		errs = append(errs, validateWhole(*whole, spec.Child("whole"))...)
	}
	return errs
}

// ValidateUpdate is Validate, and also refuses the edits that would strand volumes.
func ValidateUpdate(old, updated *v1alpha1.Pool) field.ErrorList {
	errs := Validate(updated)
	spec := field.NewPath("spec")
	switch was, now := old.Spec.File, updated.Spec.File; {
	case len(errs) > 0:
	case (was == nil) != (now == nil), (old.Spec.LVM == nil) != (updated.Spec.LVM == nil):
		errs = append(errs, field.Forbidden(spec, "a Pool cannot change between file, whole and lvm: add another Pool"))
	case old.Spec.LVM != nil && !sameLayout(*old.Spec.LVM, *updated.Spec.LVM):
		errs = append(errs, field.Forbidden(spec.Child("lvm"), "only thin.overcommit and thin.fillLimit can change: add another Pool"))
	case was != nil && path.Clean(was.Directory) != path.Clean(now.Directory):
		errs = append(errs, field.Invalid(spec.Child("file", "directory"), now.Directory,
			"cannot change from "+was.Directory+", which holds its volumes: add another Pool"))
	}
	return errs
}

func validateWhole(whole v1alpha1.WholePool, at *field.Path) (errs field.ErrorList) {
	doors := []v1alpha1.Door{v1alpha1.DoorCSI, v1alpha1.DoorDevicePlugin, v1alpha1.DoorDRA}
	for i, door := range whole.Via {
		if !slices.Contains(doors, door) {
			errs = append(errs, field.NotSupported(at.Child("via").Index(i), door, doors))
		} else if slices.Contains(whole.Via[:i], door) {
			errs = append(errs, field.Duplicate(at.Child("via").Index(i), door))
		}
	}
	choices := []v1alpha1.AfterUse{v1alpha1.AfterUseWipe, v1alpha1.AfterUseKeep}
	switch {
	case whole.AfterUse == "" && (slices.Contains(whole.Via, v1alpha1.DoorDevicePlugin) || slices.Contains(whole.Via, v1alpha1.DoorDRA)):
		errs = append(errs, field.Required(at.Child("afterUse"), "say whether a disk is erased between pods (Wipe) or not (Keep)"))
	case whole.AfterUse != "" && !slices.Contains(choices, whole.AfterUse):
		errs = append(errs, field.NotSupported(at.Child("afterUse"), whole.AfterUse, choices))
	}
	return errs
}

func validateDisks(s *v1alpha1.DiskSelector, at *field.Path) (errs field.ErrorList) {
	if s == nil || len(s.Paths) == 0 && s.Type == "" && s.MinSize == nil && s.MaxSize == nil && s.Model == "" && s.Serial == "" {
		return field.ErrorList{field.Required(at, "select disks by paths, type, minSize, maxSize, model or serial")}
	}
	if len(s.Paths) > maxPaths {
		return field.ErrorList{field.TooMany(at.Child("paths"), len(s.Paths), maxPaths)}
	}
	for i, pattern := range s.Paths {
		errs = append(errs, validatePath(pattern, at.Child("paths").Index(i))...)
		errs = append(errs, validateGlob(pattern, at.Child("paths").Index(i))...)
	}
	types := []v1alpha1.DiskType{v1alpha1.DiskNVMe, v1alpha1.DiskSSD, v1alpha1.DiskHDD}
	if s.Type != "" && !slices.Contains(types, s.Type) {
		errs = append(errs, field.NotSupported(at.Child("type"), s.Type, types))
	}
	errs = slices.Concat(errs,
		validateSize(s.MinSize, at.Child("minSize")), validateSize(s.MaxSize, at.Child("maxSize")),
		validateGlob(s.Model, at.Child("model")), validateGlob(s.Serial, at.Child("serial")))
	if s.MinSize != nil && s.MaxSize != nil && s.MinSize.Cmp(*s.MaxSize) > 0 {
		errs = append(errs, field.Invalid(at.Child("maxSize"), s.MaxSize.String(), "must not be below minSize"))
	}
	return errs
}

func validatePath(text string, at *field.Path) field.ErrorList {
	switch {
	case text == "":
		return field.ErrorList{field.Required(at, "give an absolute path")}
	case len(text) > maxPathBytes:
		return field.ErrorList{field.TooLong(at, text, maxPathBytes)}
	case !path.IsAbs(text):
		return field.ErrorList{field.Invalid(at, text, "must be an absolute path")}
	case slices.Contains(strings.Split(text, "/"), ".."):
		return field.ErrorList{field.Invalid(at, text, "must not contain '..'")}
	case strings.ContainsAny(text, "\x00\n"):
		return field.ErrorList{field.Invalid(at, text, "must not contain a line break or NUL")}
	}
	return nil
}

func validateGlob(pattern string, at *field.Path) field.ErrorList {
	if _, err := path.Match(pattern, ""); err != nil {
		return field.ErrorList{field.Invalid(at, pattern, "is not a valid glob")}
	}
	return nil
}

func validateSize(size *resource.Quantity, at *field.Path) field.ErrorList {
	if size != nil && size.Sign() <= 0 {
		return field.ErrorList{field.Invalid(at, size.String(), "must be greater than zero")}
	}
	return nil
}

// Doors returns the APIs through which a defaulted Pool gives out whole disks. A nil Pool has none.
func Doors(p *v1alpha1.Pool) []v1alpha1.Door {
	if p == nil || p.Spec.Whole == nil {
		return nil
	}
	return p.Spec.Whole.Via
}

// Directory returns where a Pool keeps its volumes' files, or "" if they are not files.
func Directory(p *v1alpha1.Pool) string {
	if p == nil || p.Spec.File == nil {
		return ""
	}
	return p.Spec.File.Directory
}

// AfterUse returns what a Pool does with a whole disk between pods, or "" if it does not say.
func AfterUse(p *v1alpha1.Pool) v1alpha1.AfterUse {
	if p == nil || p.Spec.Whole == nil {
		return ""
	}
	return p.Spec.Whole.AfterUse
}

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
