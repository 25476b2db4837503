package dra

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model/allocator"
	"berth.io/berth/internal/model/parameters"
)

// ClaimParameters are a claim's own parameters for each of its requests, by the
// request's name. A subrequest's name is "request/subrequest".
type ClaimParameters map[string]v1alpha1.DeviceParameters

// GetClassParameters returns what a class's configuration says to berth's driver,
// with that of any ConfigMap that it names.
func (c *Controller) GetClassParameters(ctx context.Context, class *resourceapi.DeviceClass) (*v1alpha1.DeviceParameters, error) {
	var p v1alpha1.DeviceParameters
	for _, config := range class.Spec.Config {
		var err error
		if p, err = parameters.ConfigMaps(c.client.ConfigMap).Apply(ctx, p, config.DeviceConfiguration, ""); err != nil {
			return nil, fmt.Errorf("DeviceClass %q: %w", class.Name, err)
		}
	}
	return &p, nil
}

// GetClaimParameters is GetClassParameters for a claim, which can name only a
// ConfigMap of its own namespace.
func (c *Controller) GetClaimParameters(ctx context.Context, claim *resourceapi.ResourceClaim) (ClaimParameters, error) {
	if claim.Namespace == "" {
		return nil, fmt.Errorf("claim %q has no namespace", claim.Name)
	}
	all := ClaimParameters{}
	for request := range allocator.ClassNames(claim) {
		for _, config := range claim.Spec.Devices.Config {
			if !parameters.Covers(config.Requests, request) {
				continue
			}
			var err error
			if all[request], err = parameters.ConfigMaps(c.client.ConfigMap).Apply(ctx, all[request], config.DeviceConfiguration, claim.Namespace); err != nil {
				return nil, fmt.Errorf("claim %q: %w", claim.Name, err)
			}
		}
	}
	return all, nil
}

// complete returns the request with all its parameters, those of every class included.
func (c *Controller) complete(ctx context.Context, request ClaimAllocation, w *world) (_ ClaimParameters, err error) {
	own := request.ClaimParameters
	if own == nil {
		if own, err = c.GetClaimParameters(ctx, request.Claim); err != nil {
			return nil, err
		}
	}
	all := ClaimParameters{}
	for name, className := range allocator.ClassNames(request.Claim) {
		base := request.ClassParameters
		if base == nil || request.Class != nil && request.Class.Name != className {
			i := slices.IndexFunc(w.classes, func(class *resourceapi.DeviceClass) bool { return class.Name == className })
			if i < 0 {
				return nil, fmt.Errorf("claim %q: there is no DeviceClass %q", request.Claim.Name, className)
			}
			if base, err = c.GetClassParameters(ctx, w.classes[i]); err != nil {
				return nil, err
			}
		}
		if all[name], err = parameters.Complete(parameters.Merge(*base, own[name])); err != nil {
			return nil, fmt.Errorf("claim %q, request %q: %w", request.Claim.Name, name, err)
		}
	}
	return all, nil
}

// fixParameters replaces berth's configuration in an allocation with these parameters, so
// that a later change to a ConfigMap cannot reach it.
func fixParameters(allocation *resourceapi.DeviceAllocationResult, all ClaimParameters) error {
	allocation.Config = slices.DeleteFunc(allocation.Config, func(config resourceapi.DeviceAllocationConfiguration) bool {
		return parameters.Ours(config.DeviceConfiguration)
	})
	fixed := map[string]bool{}
	for _, result := range allocation.Results {
		if result.Driver != v1alpha1.DRADriverName || fixed[result.Request] {
			continue
		}
		fixed[result.Request] = true
		raw, err := json.Marshal(all[result.Request])
		if err != nil {
			return err
		}
		allocation.Config = append(allocation.Config, resourceapi.DeviceAllocationConfiguration{
			Source: resourceapi.AllocationConfigSourceClaim, Requests: []string{result.Request},
			DeviceConfiguration: resourceapi.DeviceConfiguration{
				Opaque: &resourceapi.OpaqueDeviceConfiguration{Driver: v1alpha1.DRADriverName, Parameters: runtime.RawExtension{Raw: raw}},
			},
		})
	}
	return nil
}
