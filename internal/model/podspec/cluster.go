package podspec

import (
	"reflect"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"
)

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
	case "VolumeSource":
		class.implemented += " csi"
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
