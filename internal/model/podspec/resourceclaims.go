package podspec

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/validate/content"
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
