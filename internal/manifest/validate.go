package manifest

import (
	corev1 "k8s.io/api/core/v1"
	apivalidation "k8s.io/apimachinery/pkg/api/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/podspec"
	"berth.io/berth/internal/poolspec"
)

// validate checks a defaulted object.
func validate(object Object) field.ErrorList {
	errs := apivalidation.ValidateObjectMetaAccessor(object, object.GetNamespace() != "", apivalidation.NameIsDNSSubdomain, field.NewPath("metadata"))
	if template, path := templateOf(object); template != nil {
		errs = append(errs, podspec.Unsupported(&template.Spec, path.Child("spec"))...)
	}
	switch object := object.(type) {
	case *corev1.Pod:
		errs = append(errs, podspec.Unsupported(&object.Spec, field.NewPath("spec"))...)
	case *v1alpha1.Pool:
		errs = append(errs, poolspec.Validate(object)...)
	}
	return errs
}
