package podspec

import (
	"reflect"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

const appArmorPrefix = corev1.DeprecatedAppArmorBetaContainerAnnotationKeyPrefix

// annotatedAppArmor is the profile that a legacy annotation's value names, or
// nil if it names none.
func annotatedAppArmor(value string) *corev1.AppArmorProfile {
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
	profile := annotatedAppArmor(pod.Annotations[appArmorPrefix+c.Name])
	if profile == nil || reflect.DeepEqual(profile, pod.Spec.SecurityContext.AppArmorProfile) {
		return
	}
	setIfNil(&c.SecurityContext, corev1.SecurityContext{})
	setIfNil(&c.SecurityContext.AppArmorProfile, *profile)
}
