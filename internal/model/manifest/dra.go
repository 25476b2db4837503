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
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model/parameters"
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
