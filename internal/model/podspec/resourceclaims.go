package podspec

import (
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/validate/content"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"
)

func (v *validator) resourceClaims(path *field.Path) {
	names := map[string]bool{}
	for i, claim := range v.spec.ResourceClaims {
		at := path.Child("resourceClaims").Index(i)
		v.Name(at.Child("name"), claim.Name, content.IsDNS1123Label)
		v.Unique(at.Child("name"), claim.Name, names)
		v.ExactlyOne(at, "resourceClaimName resourceClaimTemplateName", claim.ResourceClaimName != nil, claim.ResourceClaimTemplateName != nil)
		if name := claim.ResourceClaimName; name != nil {
			v.Name(at.Child("resourceClaimName"), *name, content.IsDNS1123Subdomain)
		}
		if name := claim.ResourceClaimTemplateName; name != nil {
			v.Name(at.Child("resourceClaimTemplateName"), *name, content.IsDNS1123Subdomain)
		}
	}
	for c, container := range Containers(v.spec, path) {
		for i, claim := range c.Resources.Claims {
			at := container.Child("resources", "claims").Index(i)
			v.Forbid(at.Child("name"), !names[claim.Name], "the pod has no such claim; add it to spec.resourceClaims")
			v.Optional(at.Child("request"), claim.Request, content.IsDNS1123Label)
			v.Forbid(at, slices.ContainsFunc(c.Resources.Claims[:i], func(earlier corev1.ResourceClaim) bool {
				return earlier.Name == claim.Name && (earlier.Request == claim.Request || earlier.Request == "" || claim.Request == "")
			}), "an earlier entry names the same devices; remove one")
		}
	}
}

// DeviceClassOf returns the DeviceClass that a resource such as deviceclass.resource.kubernetes.io/CLASS names.
func DeviceClassOf(resource corev1.ResourceName) (class string, ok bool) {
	return strings.CutPrefix(string(resource), resourceapi.ResourceDeviceClassPrefix)
}

// ServedByClaim says whether a container gets an extended resource through the
// ResourceClaim that was made for its pod, and so not from a device plugin.
func ServedByClaim(pod *corev1.Pod, container string, resource corev1.ResourceName) bool {
	status := pod.Status.ExtendedResourceClaimStatus
	return status != nil && slices.ContainsFunc(status.RequestMappings, func(m corev1.ContainerExtendedResourceRequest) bool {
		return m.ContainerName == container && m.ResourceName == string(resource)
	})
}

// HasResourceClaims says whether a pod names a ResourceClaim, or has one for its extended resources.
func HasResourceClaims(pod *corev1.Pod) bool {
	return len(pod.Spec.ResourceClaims) > 0 || pod.Status.ExtendedResourceClaimStatus != nil
}

// CheckResourceName says why a kubelet would refuse name as a plugin's resource.
func CheckResourceName(name string) error {
	if !strings.Contains(name, "/") {
		return fmt.Errorf("resource name %q needs a domain, as in example.com/%s", name, name)
	}
	if strings.Contains(name, "kubernetes.io/") || strings.HasPrefix(name, "requests.") {
		return fmt.Errorf("resource name %q is reserved for Kubernetes", name)
	}
	// The name must still be valid as a quota's key.
	if causes := validation.IsQualifiedName("requests." + name); len(causes) > 0 {
		return fmt.Errorf("resource name %q: %s", name, causes[0])
	}
	return nil
}
