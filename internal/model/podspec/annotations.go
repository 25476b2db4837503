package podspec

import (
	"cmp"
	"maps"
	"reflect"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/utils/ptr"
)

// profileAnnotations checks the annotations that came before the seccomp and
// AppArmor fields.
func (v *validator) profileAnnotations(path, spec *field.Path) {
	shared := ptr.Deref(v.spec.SecurityContext, corev1.PodSecurityContext{})
	v.seccompAnnotation(corev1.SeccompPodAnnotationKey, shared.SeccompProfile, path)
	names := map[string]bool{}
	for c, at := range Containers(v.spec, spec) {
		names[c.Name] = true
		own := ptr.Deref(c.SecurityContext, corev1.SecurityContext{})
		v.seccompAnnotation(corev1.SeccompContainerAnnotationKeyPrefix+c.Name, cmp.Or(own.SeccompProfile, shared.SeccompProfile), path)
		annotated, set := AnnotatedAppArmor(v.meta.Annotations[appArmorPrefix+c.Name]), cmp.Or(own.AppArmorProfile, shared.AppArmorProfile)
		v.Forbid(at.Child("securityContext", "appArmorProfile", "type"), annotated != nil && set != nil && !reflect.DeepEqual(annotated, set),
			"the pod's AppArmor annotation names another profile; remove the annotation")
	}
	for _, key := range slices.Sorted(maps.Keys(v.meta.Annotations)) {
		if name, ok := strings.CutPrefix(key, appArmorPrefix); ok {
			value := v.meta.Annotations[key]
			v.Forbid(path.Key(key), !names[name], "the pod has no container of that name")
			v.Forbid(path.Key(key), value != "" && AnnotatedAppArmor(value) == nil, "must be runtime/default, unconfined or localhost/PROFILE")
		}
	}
}

// seccompAnnotation refuses an annotation that the field does not repeat:
// Kubernetes ignores it, and the container would run unconfined.
func (v *validator) seccompAnnotation(key string, set *corev1.SeccompProfile, path *field.Path) {
	value, ok := v.meta.Annotations[key]
	if !ok {
		return
	}
	agrees := value == corev1.SeccompProfileNameUnconfined
	switch profile := ptr.Deref(set, corev1.SeccompProfile{}); profile.Type {
	case corev1.SeccompProfileTypeRuntimeDefault:
		agrees = lists("runtime/default docker/default", value)
	case corev1.SeccompProfileTypeLocalhost:
		agrees = value == corev1.SeccompLocalhostProfileNamePrefix+ptr.Deref(profile.LocalhostProfile, "")
	}
	if !agrees {
		v.Add(Refuse(path.Key(key), "the annotation has no effect; set securityContext.seccompProfile instead"))
	}
}

const appArmorPrefix = corev1.DeprecatedAppArmorBetaContainerAnnotationKeyPrefix

// AnnotatedAppArmor is the profile that a legacy annotation's value names, or
// nil if it names none.
func AnnotatedAppArmor(value string) *corev1.AppArmorProfile {
	switch name, local := strings.CutPrefix(value, corev1.DeprecatedAppArmorBetaProfileNamePrefix); {
	case value == corev1.DeprecatedAppArmorBetaProfileNameUnconfined:
		return &corev1.AppArmorProfile{Type: corev1.AppArmorProfileTypeUnconfined}
	case value == corev1.DeprecatedAppArmorBetaProfileRuntimeDefault:
		return &corev1.AppArmorProfile{Type: corev1.AppArmorProfileTypeRuntimeDefault}
	case local:
		return &corev1.AppArmorProfile{Type: corev1.AppArmorProfileTypeLocalhost, LocalhostProfile: &name}
	}
	return nil
}

// adoptAppArmorAnnotation copies the legacy annotation into the container's
// field, unless that is set or the pod's says the same.
func adoptAppArmorAnnotation(pod *corev1.Pod, c *corev1.Container) {
	profile := AnnotatedAppArmor(pod.Annotations[appArmorPrefix+c.Name])
	if profile == nil || reflect.DeepEqual(profile, pod.Spec.SecurityContext.AppArmorProfile) {
		return
	}
	setIfNil(&c.SecurityContext, corev1.SecurityContext{})
	setIfNil(&c.SecurityContext.AppArmorProfile, *profile)
}
