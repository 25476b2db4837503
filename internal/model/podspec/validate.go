package podspec

import (
	"math"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/validate/content"
	apivalidation "k8s.io/apimachinery/pkg/api/validation"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	metavalidation "k8s.io/apimachinery/pkg/apis/meta/v1/validation"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/utils/ptr"

	"berth.io/berth/internal/model/podspec/check"
)

// Validate returns what Kubernetes would reject in a defaulted pod's spec and
// annotations, and what berth refuses. Ignored fields are not checked.
func Validate(pod *corev1.Pod) field.ErrorList {
	v := validator{meta: &pod.ObjectMeta, spec: &pod.Spec, podName: pod.Name}
	v.pod(nil)
	return v.Errs
}

// ValidateTemplate is Validate for a workload's template, with its labels.
// Each pod will also have a volume for each of claims.
func ValidateTemplate(template *corev1.PodTemplateSpec, path *field.Path, claims []corev1.PersistentVolumeClaim) field.ErrorList {
	v := validator{meta: &template.ObjectMeta, spec: &template.Spec, claims: claims}
	v.templateMeta(&template.ObjectMeta, path.Child("metadata"))
	v.pod(path)
	return v.Errs
}

type validator struct {
	check.List
	meta *metav1.ObjectMeta
	spec *corev1.PodSpec
	// podName is empty for a template.
	podName string
	claims  []corev1.PersistentVolumeClaim
	// isClaim says, for each volume's name, whether a claim backs it.
	isClaim map[string]bool
}

func (v *validator) pod(root *field.Path) {
	spec, path := v.spec, root.Child("spec")
	v.Add(Unsupported(spec, path)...)
	v.volumes(path.Child("volumes"))
	v.containers(path)
	v.podResources(path)
	v.resourceClaims(path)
	v.podSecurity(path.Child("securityContext"))
	v.Forbid(path.Child("shareProcessNamespace"), spec.HostPID && ptr.Deref(spec.ShareProcessNamespace, false), "cannot be true together with hostPID; keep one")
	v.profileAnnotations(root.Child("metadata", "annotations"), path)
	v.network(path)
	v.nodeAffinity(path.Child("affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution", "nodeSelectorTerms"))
	v.Add(metavalidation.ValidateLabels(spec.NodeSelector, path.Child("nodeSelector"))...)
	v.Optional(path.Child("nodeName"), spec.NodeName, content.IsDNS1123Subdomain)
	v.Optional(path.Child("serviceAccountName"), spec.ServiceAccountName, content.IsDNS1123Subdomain)
	if name := spec.RuntimeClassName; name != nil {
		v.Format(path.Child("runtimeClassName"), *name, content.IsDNS1123Subdomain)
	}
	check.OneOf(&v.List, path.Child("restartPolicy"), &spec.RestartPolicy, corev1.RestartPolicyAlways, corev1.RestartPolicyOnFailure, corev1.RestartPolicyNever)
	check.Between(&v.List, path.Child("activeDeadlineSeconds"), spec.ActiveDeadlineSeconds, 1, math.MaxInt32)
	if spec.OS != nil {
		v.Require(path.Child("os", "name"), spec.OS.Name != "", "use linux")
	}
}

func (v *validator) templateMeta(meta *metav1.ObjectMeta, path *field.Path) {
	v.Add(metavalidation.ValidateLabels(meta.Labels, path.Child("labels"))...)
	v.Add(apivalidation.ValidateAnnotations(meta.Annotations, path.Child("annotations"))...)
}

func (v *validator) network(path *field.Path) {
	spec := v.spec
	v.Optional(path.Child("hostname"), spec.Hostname, content.IsDNS1123Label)
	v.Optional(path.Child("subdomain"), spec.Subdomain, content.IsDNS1123Label)
	if name, at := spec.HostnameOverride, path.Child("hostnameOverride"); name != nil {
		v.Format(at, *name, content.IsDNS1123Subdomain)
		v.Forbid(at, len(*name) > 64, "a host name has at most 64 characters")
		v.Forbid(at, spec.HostNetwork || ptr.Deref(spec.SetHostnameAsFQDN, false), "hostNetwork and setHostnameAsFQDN choose the host name too; remove one of them")
	}
	for i, alias := range spec.HostAliases {
		at := path.Child("hostAliases").Index(i)
		v.ip(at.Child("ip"), alias.IP)
		for j, name := range alias.Hostnames {
			v.Format(at.Child("hostnames").Index(j), name, content.IsDNS1123Subdomain)
		}
	}
	check.OneOf(&v.List, path.Child("dnsPolicy"), &spec.DNSPolicy, corev1.DNSClusterFirst, corev1.DNSClusterFirstWithHostNet, corev1.DNSDefault, corev1.DNSNone)
	if spec.DNSPolicy == corev1.DNSNone {
		v.Require(path.Child("dnsConfig", "nameservers"), spec.DNSConfig != nil && len(spec.DNSConfig.Nameservers) > 0, "dnsPolicy None needs a name server")
	}
	if spec.DNSConfig != nil {
		v.dns(spec.DNSConfig, path.Child("dnsConfig"))
	}
}

func (v *validator) dns(config *corev1.PodDNSConfig, path *field.Path) {
	v.Forbid(path.Child("nameservers"), len(config.Nameservers) > 3, "at most 3 name servers are allowed")
	for i, server := range config.Nameservers {
		v.ip(path.Child("nameservers").Index(i), server)
	}
	v.Forbid(path.Child("searches"), len(config.Searches) > 32 || len(strings.Join(config.Searches, " ")) > 2048,
		"at most 32 domains, of 2048 characters in all, are allowed")
	for i, domain := range config.Searches {
		if domain != "." {
			v.Format(path.Child("searches").Index(i), strings.TrimSuffix(domain, "."), validation.IsDNS1123SubdomainWithUnderscore)
		}
	}
	for i, option := range config.Options {
		v.Require(path.Child("options").Index(i).Child("name"), option.Name != "", "")
	}
}

func (v *validator) ip(path *field.Path, address string) {
	v.Add(validation.IsValidIPForLegacyField(path, address, true, nil)...)
}

func (v *validator) nodeAffinity(path *field.Path) {
	affinity := v.spec.Affinity
	if affinity == nil || affinity.NodeAffinity == nil || affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution == nil {
		return
	}
	terms := affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution.NodeSelectorTerms
	v.Require(path, len(terms) > 0, "add a term, or remove the affinity")
	for i, term := range terms {
		for j, r := range term.MatchExpressions {
			v.nodeLabel(r, path.Index(i).Child("matchExpressions").Index(j))
		}
		for j, r := range term.MatchFields {
			at := path.Index(i).Child("matchFields").Index(j)
			check.OneOf(&v.List, at.Child("key"), &r.Key, metav1.ObjectNameField)
			check.OneOf(&v.List, at.Child("operator"), &r.Operator, corev1.NodeSelectorOpIn, corev1.NodeSelectorOpNotIn)
			if v.Require(at.Child("values"), len(r.Values) == 1, "give exactly one node name") {
				v.Format(at.Child("values").Index(0), r.Values[0], content.IsDNS1123Subdomain)
			}
		}
	}
}

func (v *validator) nodeLabel(r corev1.NodeSelectorRequirement, path *field.Path) {
	v.Format(path.Child("key"), r.Key, content.IsLabelKey)
	switch values := path.Child("values"); r.Operator {
	case corev1.NodeSelectorOpIn, corev1.NodeSelectorOpNotIn:
		v.Require(values, len(r.Values) > 0, "this operator needs a value")
	case corev1.NodeSelectorOpExists, corev1.NodeSelectorOpDoesNotExist:
		v.Forbid(values, len(r.Values) > 0, "this operator takes no value; remove them")
	case corev1.NodeSelectorOpGt, corev1.NodeSelectorOpLt:
		v.Require(values, len(r.Values) == 1, "this operator needs exactly one value")
	default:
		v.Add(field.NotSupported(path.Child("operator"), r.Operator, []string{"In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"}))
	}
	for i, value := range r.Values {
		v.Format(path.Child("values").Index(i), value, content.IsLabelValue)
	}
}
