package manifest

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/validate/content"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/dynamic-resource-allocation/cel"
	"k8s.io/utils/ptr"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model/parameters"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/model/podspec/check"
)

// setOpaque keeps a driver's parameters as JSON.
func setOpaque(node *yaml.Node, target *runtime.RawExtension) (err error) {
	if node.Kind != yaml.MappingNode {
		return fmt.Errorf("expected a mapping, found %s", describe(node))
	}
	var fields map[string]any
	if err = node.Decode(&fields); err == nil {
		target.Raw, err = json.Marshal(fields)
	}
	if err != nil {
		return fmt.Errorf("the parameters cannot be written as JSON: %s", strings.Join(strings.Fields(err.Error()), " "))
	}
	return nil
}

// deviceClaimOf returns what a ResourceClaim or its template asks for, and its path, or nil.
func deviceClaimOf(object Object) (*resourceapi.DeviceClaim, *field.Path) {
	switch object := object.(type) {
	case *resourceapi.ResourceClaim:
		return &object.Spec.Devices, field.NewPath("spec", "devices")
	case *resourceapi.ResourceClaimTemplate:
		return &object.Spec.Spec.Devices, field.NewPath("spec", "spec", "devices")
	}
	return nil, nil
}

// choice is the fields that an exact request and a subrequest share.
type choice struct {
	path        *field.Path
	class       string
	selectors   []resourceapi.DeviceSelector
	mode        *resourceapi.DeviceAllocationMode
	count       *int64
	tolerations []resourceapi.DeviceToleration
	consumes    bool
}

func choicesOf(object Object) (all []choice) {
	claim, path := deviceClaimOf(object)
	if claim == nil {
		return nil
	}
	for i, request := range claim.Requests {
		at := path.Child("requests").Index(i)
		if r := request.Exactly; r != nil {
			all = append(all, choice{at.Child("exactly"), r.DeviceClassName, r.Selectors, &r.AllocationMode, &r.Count, r.Tolerations, r.Capacity != nil})
		}
		for j := range request.FirstAvailable {
			r := &request.FirstAvailable[j]
			all = append(all, choice{at.Child("firstAvailable").Index(j), r.DeviceClassName, r.Selectors, &r.AllocationMode, &r.Count, r.Tolerations, r.Capacity != nil})
		}
	}
	return all
}

func defaultDevices(object Object) {
	for _, c := range choicesOf(object) {
		if *c.mode = cmp.Or(*c.mode, resourceapi.DeviceAllocationModeExactCount); *c.mode == resourceapi.DeviceAllocationModeExactCount {
			*c.count = cmp.Or(*c.count, 1)
		}
		for i := range c.tolerations {
			c.tolerations[i].Operator = cmp.Or(c.tolerations[i].Operator, resourceapi.DeviceTolerationOpEqual)
		}
	}
}

// devices adds the classes and ConfigMaps that a claim or its template names.
func (n *needs) devices(object Object) {
	for _, c := range choicesOf(object) {
		if !slices.Contains([]string{v1alpha1.DiskClass, v1alpha1.DeviceClass}, c.class) {
			n.global("DeviceClass", c.class, c.path.Child("deviceClassName"))
		}
	}
	if claim, path := deviceClaimOf(object); claim != nil {
		for i, config := range claim.Config {
			if !parameters.Ours(config.DeviceConfiguration) {
				continue
			}
			if p, err := parameters.Decode(config.Opaque.Parameters.Raw, n.namespace); err == nil && p.ConfigMap.Name != "" {
				n.local("ConfigMap", p.ConfigMap.Name, nil, need{path: path.Child("config").Index(i).Child("opaque", "parameters")})
			}
		}
	}
}

func (n *needs) resourceClaims(spec *corev1.PodSpec, path *field.Path) {
	for i, claim := range spec.ResourceClaims {
		at := path.Child("resourceClaims").Index(i)
		if name := claim.ResourceClaimName; name != nil {
			n.local("ResourceClaim", *name, nil, need{path: at.Child("resourceClaimName")})
		}
		if name := claim.ResourceClaimTemplateName; name != nil {
			n.local("ResourceClaimTemplate", *name, nil, need{path: at.Child("resourceClaimTemplateName")})
		}
	}
}

// devices checks the DRA kinds.
func (v *validator) devices(object Object) {
	spec := field.NewPath("spec")
	switch object := object.(type) {
	case *resourceapi.DeviceClass:
		v.selectors(object.Spec.Selectors, spec)
		for i, config := range object.Spec.Config {
			v.opaque(config.DeviceConfiguration, "", spec.Child("config").Index(i))
		}
		if name := object.Spec.ExtendedResourceName; name != nil {
			v.extendedResourceName(*name, spec.Child("extendedResourceName"))
		}
	case *resourceapi.ResourceSlice:
		v.Name(spec.Child("driver"), object.Spec.Driver, content.IsDNS1123Subdomain)
		v.Forbid(spec.Child("driver"), object.Spec.Driver == v1alpha1.DRADriverName, "berth lists its own devices; add DRA to a Pool's whole.via")
		v.Require(spec.Child("pool", "name"), object.Spec.Pool.Name != "", "")
		check.AtLeast(&v.List, spec.Child("pool", "resourceSliceCount"), &object.Spec.Pool.ResourceSliceCount, 1)
		v.ExactlyOne(spec, "nodeName nodeSelector allNodes", object.Spec.NodeName != nil, object.Spec.NodeSelector != nil, ptr.Deref(object.Spec.AllNodes, false))
		names := map[string]bool{}
		for i, device := range object.Spec.Devices {
			v.Name(spec.Child("devices").Index(i).Child("name"), device.Name, content.IsDNS1123Label)
			v.Unique(spec.Child("devices").Index(i).Child("name"), device.Name, names)
		}
	}
	if claim, path := deviceClaimOf(object); claim != nil {
		v.deviceClaim(claim, object.GetNamespace(), path)
	}
	for _, c := range choicesOf(object) {
		v.Name(c.path.Child("deviceClassName"), c.class, content.IsDNS1123Subdomain)
		v.selectors(c.selectors, c.path)
		check.OneOf(&v.List, c.path.Child("allocationMode"), c.mode, resourceapi.DeviceAllocationModeExactCount, resourceapi.DeviceAllocationModeAll)
		if *c.mode == resourceapi.DeviceAllocationModeExactCount {
			check.Between(&v.List, c.path.Child("count"), c.count, 1, resourceapi.AllocationResultsMaxSize)
		}
		v.Forbid(c.path.Child("count"), *c.mode == resourceapi.DeviceAllocationModeAll && *c.count != 0, "allocationMode All takes no count; remove it")
		v.refuse(c.path.Child("capacity"), c.consumes, "devices are given whole; compare device.capacity in a selector")
	}
}

func (v *validator) extendedResourceName(name string, path *field.Path) {
	v.Format(path, name, content.IsLabelKey)
	v.Forbid(path, !strings.Contains(name, "/") || strings.Contains(name, corev1.ResourceDefaultNamespacePrefix) || strings.HasPrefix(name, corev1.DefaultResourceRequestsPrefix),
		"use a name in a domain of your own, such as example.com/disk")
	v.Forbid(path, strings.HasPrefix(name, v1alpha1.DiskResourcePrefix), "a Pool's device plugin serves that name; use another")
}

func (v *validator) deviceClaim(claim *resourceapi.DeviceClaim, namespace string, path *field.Path) {
	names := map[string]bool{}
	v.Forbid(path.Child("requests"), len(claim.Requests) > resourceapi.DeviceRequestsMaxSize, fmt.Sprintf("at most %d requests are allowed", resourceapi.DeviceRequestsMaxSize))
	for i, request := range claim.Requests {
		at := path.Child("requests").Index(i)
		v.Name(at.Child("name"), request.Name, content.IsDNS1123Label)
		v.Unique(at.Child("name"), request.Name, names)
		v.ExactlyOne(at, "exactly firstAvailable", request.Exactly != nil, len(request.FirstAvailable) > 0)
		v.refuse(at.Child("exactly", "adminAccess"), request.Exactly != nil && ptr.Deref(request.Exactly.AdminAccess, false), "a device has one holder; remove it")
		for j, sub := range request.FirstAvailable {
			v.Name(at.Child("firstAvailable").Index(j).Child("name"), sub.Name, content.IsDNS1123Label)
			v.Unique(at.Child("firstAvailable").Index(j).Child("name"), request.Name+"/"+sub.Name, names)
		}
	}
	known := func(requests []string, at *field.Path) {
		for i, name := range requests {
			v.Forbid(at.Child("requests").Index(i), !names[name], "the claim has no such request")
		}
	}
	for i, constraint := range claim.Constraints {
		at := path.Child("constraints").Index(i)
		known(constraint.Requests, at)
		if constraint.DistinctAttribute != nil {
			v.Add(podspec.Refuse(at.Child("distinctAttribute"), "only matchAttribute constrains devices; use selectors"))
		} else if v.Require(at.Child("matchAttribute"), constraint.MatchAttribute != nil, "") {
			v.Forbid(at.Child("matchAttribute"), !strings.Contains(string(*constraint.MatchAttribute), "/"), "name the attribute with its domain, such as dra.berth.io/numaNode")
		}
	}
	for i, config := range claim.Config {
		known(config.Requests, path.Child("config").Index(i))
		v.opaque(config.DeviceConfiguration, namespace, path.Child("config").Index(i))
	}
}

func (v *validator) selectors(selectors []resourceapi.DeviceSelector, path *field.Path) {
	if len(selectors) > resourceapi.DeviceSelectorsMaxSize {
		v.Forbid(path.Child("selectors"), true, fmt.Sprintf("at most %d selectors are allowed", resourceapi.DeviceSelectorsMaxSize))
		return
	}
	for i, selector := range selectors {
		at := path.Child("selectors").Index(i).Child("cel", "expression")
		if v.Require(at, selector.CEL != nil && selector.CEL.Expression != "", "") {
			fault := celFault(selector.CEL.Expression)
			v.Forbid(at, fault != "", fault)
		}
	}
}

func celFault(expression string) string {
	if len(expression) > resourceapi.CELSelectorExpressionMaxLength {
		return fmt.Sprintf("an expression has at most %d bytes", resourceapi.CELSelectorExpressionMaxLength)
	}
	switch result := cel.GetCompiler(cel.Features{}).CompileCELExpression(expression, cel.Options{}); {
	case result.Error != nil:
		first, _, _ := strings.Cut(result.Error.Detail, "\n")
		return first
	case result.MaxCost > resourceapi.CELSelectorExpressionMaxCost:
		return "the expression could take too long; simplify it"
	}
	return ""
}

func (v *validator) opaque(config resourceapi.DeviceConfiguration, namespace string, path *field.Path) {
	at := path.Child("opaque")
	if !v.Require(at, config.Opaque != nil, "") {
		return
	}
	v.Name(at.Child("driver"), config.Opaque.Driver, content.IsDNS1123Subdomain)
	raw := config.Opaque.Parameters.Raw
	v.Forbid(at.Child("parameters"), len(raw) > resourceapi.OpaqueParametersMaxLength, fmt.Sprintf("the parameters have over %d bytes", resourceapi.OpaqueParametersMaxLength))
	if v.Require(at.Child("parameters"), len(raw) > 0, "") && parameters.Ours(config) {
		if _, err := parameters.Decode(raw, namespace); err != nil {
			v.Forbid(at.Child("parameters"), true, err.Error())
		}
	}
}
