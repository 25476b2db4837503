package parameters

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"berth.io/berth/api/v1alpha1"
)

// ConfigMaps reads a ConfigMap.
type ConfigMaps func(ctx context.Context, namespace, name string) (*corev1.ConfigMap, error)

// Apply lays one entry of configuration, with its ConfigMap, over base. Another
// driver's changes nothing. The namespace is as for Decode.
func (read ConfigMaps) Apply(ctx context.Context, base v1alpha1.DeviceParameters, config resourceapi.DeviceConfiguration, namespace string) (v1alpha1.DeviceParameters, error) {
	if !Ours(config) {
		return base, nil
	}
	inline, err := Decode(config.Opaque.Parameters.Raw, namespace)
	if err != nil {
		return base, err
	}
	if ref := inline.ConfigMap; ref.Name != "" {
		object, err := read(ctx, ref.Namespace, ref.Name)
		if apierrors.IsForbidden(err) {
			err = fmt.Errorf("put the parameters in the claim or class itself, or set the chart's dra.configMaps to true: %w", err)
		}
		if err != nil {
			return base, fmt.Errorf("read the parameters in ConfigMap %s/%s: %w", ref.Namespace, ref.Name, err)
		}
		stored, err := fromData(object.Data)
		if len(object.BinaryData) > 0 {
			err = errors.New("parameters go under data, not binaryData")
		}
		if err != nil {
			return base, fmt.Errorf("%w in ConfigMap %s/%s: %w", ErrInvalid, ref.Namespace, ref.Name, err)
		}
		base = Merge(base, stored)
	}
	return Merge(base, inline), nil
}

// Ours says whether an entry of configuration is for berth's driver.
func Ours(config resourceapi.DeviceConfiguration) bool {
	return config.Opaque != nil && config.Opaque.Driver == v1alpha1.DRADriverName
}

// Covers says whether configuration for those requests applies to one, which may be a subrequest.
func Covers(requests []string, request string) bool {
	parent, _, _ := strings.Cut(request, "/")
	return len(requests) == 0 || slices.Contains(requests, request) || slices.Contains(requests, parent)
}

// Resolve returns the complete parameters of one request of a claim in that
// namespace, from its allocation's configuration. The claim's override the class's.
func (read ConfigMaps) Resolve(ctx context.Context, configs []resourceapi.DeviceAllocationConfiguration, namespace, request string) (p v1alpha1.DeviceParameters, err error) {
	for _, layer := range []struct {
		source    resourceapi.AllocationConfigSource
		namespace string
	}{{resourceapi.AllocationConfigSourceClass, ""}, {resourceapi.AllocationConfigSourceClaim, namespace}} {
		for _, config := range configs {
			if config.Source == layer.source && Covers(config.Requests, request) && err == nil {
				p, err = read.Apply(ctx, p, config.DeviceConfiguration, layer.namespace)
			}
		}
	}
	if err == nil {
		p, err = Complete(p)
	}
	if err != nil {
		return p, fmt.Errorf("request %q: %w", request, err)
	}
	return p, nil
}
