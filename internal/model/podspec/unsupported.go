// Package podspec knows what a Pod means to berth: Kubernetes' defaults, its
// validation, and which fields berth refuses. It does no I/O and never looks
// beyond the pod that it is given.
package podspec

import (
	"fmt"
	"reflect"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"
)

// Unsupported names every field of spec that berth can neither honour nor
// safely ignore. It accepts a spec with or without its defaults.
func Unsupported(spec *corev1.PodSpec, path *field.Path) field.ErrorList {
	return unsupported(spec, path, classify)
}

func unsupported(spec *corev1.PodSpec, path *field.Path, classify func(reflect.Type) classes) field.ErrorList {
	errs := refusedFields(reflect.ValueOf(spec), path, classify)
	errs = append(errs, machineSysctls(spec.SecurityContext, path.Child("securityContext"))...)
	errs = append(errs, refusedMedia(spec, path)...)
	for c, at := range Containers(spec, path) {
		errs = append(errs, refusedCapabilities(c.SecurityContext, at.Child("securityContext"))...)
	}
	return errs
}

// Refuse reports a field that Kubernetes accepts and berth does not. Advice is
// the reason, then after a semicolon the likely fix.
func Refuse(path *field.Path, advice string) *field.Error {
	return field.Forbidden(path, "not supported by berth: "+advice)
}

// refusedFields walks the implemented fields under v. A field that classify
// does not know is refused, so a new one can never be dropped silently.
func refusedFields(v reflect.Value, path *field.Path, classify func(reflect.Type) classes) (errs field.ErrorList) {
	v = reflect.Indirect(v)
	if v.Kind() == reflect.Slice {
		for i := range v.Len() {
			errs = append(errs, refusedFields(v.Index(i), path.Index(i), classify)...)
		}
		return errs
	}
	if !v.IsValid() || !isCoreStruct(v.Type()) {
		return nil
	}
	class := classify(v.Type())
	for f, value := range v.Fields() {
		name := jsonName(f)
		switch rule, refused := class.refused[name]; {
		case f.Anonymous && name == "":
			errs = append(errs, refusedFields(value, path, classify)...)
		case isUnset(value) || lists(class.ignored, name):
		case lists(class.implemented, name):
			errs = append(errs, refusedFields(value, path.Child(name), classify)...)
		case !refused:
			errs = append(errs, Refuse(path.Child(name), "the field is newer than this version; remove it"))
		case !lists(rule.except, spelling(value)):
			errs = append(errs, Refuse(path.Child(name), rule.advice))
		}
	}
	return errs
}

// isCoreStruct leaves out quantities, metadata and selectors, which are
// implemented or not as a whole.
func isCoreStruct(t reflect.Type) bool {
	return t.Kind() == reflect.Struct && t.PkgPath() == reflect.TypeFor[corev1.Pod]().PkgPath()
}

func jsonName(f reflect.StructField) string {
	name, _, _ := strings.Cut(f.Tag.Get("json"), ",")
	return name
}

func isUnset(v reflect.Value) bool {
	if v.Kind() == reflect.Slice || v.Kind() == reflect.Map {
		return v.Len() == 0
	}
	return v.IsZero()
}

// spelling is a value as refusal.except writes it.
func spelling(v reflect.Value) string {
	v = reflect.Indirect(v)
	if v.Kind() != reflect.Struct {
		return fmt.Sprint(v.Interface())
	}
	for _, value := range v.Fields() {
		if !isUnset(value) {
			return "{...}"
		}
	}
	return "{}"
}

func lists(words, word string) bool {
	return slices.Contains(strings.Fields(words), word)
}

// UnsupportedInCluster is Unsupported for a pod whose node has an API server.
func UnsupportedInCluster(spec *corev1.PodSpec, path *field.Path) field.ErrorList {
	errs := unsupported(spec, path, classifyInCluster)
	for i, c := range spec.EphemeralContainers {
		errs = append(errs, refusedCapabilities(c.SecurityContext, path.Child("ephemeralContainers").Index(i).Child("securityContext"))...)
	}
	return errs
}

// classifyInCluster adds what an API server gives a node. What it ignores is
// the control plane's to carry out.
func classifyInCluster(t reflect.Type) classes {
	class := classify(t)
	switch t.Name() {
	case "PodSpec":
		class.implemented += " ephemeralContainers readinessGates"
		class.ignored += " schedulingGates schedulingGroup evictionResponders"
	case "PodSecurityContext", "SecurityContext":
		// A pod that could land on either system asks nothing of Linux with it.
		class.ignored = "windowsOptions"
	case "PodOS":
		// The node turns another system's pod away, under Kubernetes' own reason.
		class.ignored = "name"
	case "PodReadinessGate":
		class.implemented = "conditionType"
	case "EphemeralContainer":
		class.implemented = "targetContainerName"
	case "EphemeralContainerCommon":
		return classify(reflect.TypeFor[corev1.Container]())
	case "EphemeralVolumeSource":
		class.ignored = "volumeClaimTemplate"
	case "CSIVolumeSource":
		class.implemented = "driver readOnly fsType volumeAttributes nodePublishSecretRef"
	case "VolumeProjection":
		class.implemented += " serviceAccountToken"
		class.refused = refusals{
			"clusterTrustBundle": {"", "trust bundles are not read; mount a ConfigMap"},
			"podCertificate":     {"", "certificates are not requested for pods; mount a Secret"},
		}
	case "ServiceAccountTokenProjection":
		return classes{implemented: "audience expirationSeconds path", refused: refusals{"user": noFileOwner}}
	}
	return class
}
