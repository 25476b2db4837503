// Package parameters decodes, checks and merges the DeviceParameters of
// ResourceClaims and DeviceClasses. It never lets a claim read a ConfigMap
// outside its namespace.
package parameters

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"
	"sigs.k8s.io/json"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model/placement"
)

// maxPath is well below the kernel's limit, which a runtime's own prefix counts towards.
const maxPath = 1024

// ErrInvalid marks a fault of the parameters, which trying again will not repair.
var ErrInvalid = errors.New("invalid " + v1alpha1.DeviceParametersKind)

// Decode reads opaque configuration strictly. The namespace is the claim's, or
// empty for a DeviceClass. The result's ConfigMap, if any, has its namespace.
func Decode(raw []byte, namespace string) (p v1alpha1.DeviceParameters, _ error) {
	strict, err := json.UnmarshalStrict(raw, &p)
	if err == nil && len(strict) > 0 {
		err = fmt.Errorf("%w; %s", strict[0], advise(strings.Contains(strict[0].Error(), `"afterUse"`)))
	}
	if err == nil && (p.APIVersion != v1alpha1.GroupVersion.String() || p.Kind != v1alpha1.DeviceParametersKind) {
		err = fmt.Errorf("set apiVersion: %s and kind: %s", v1alpha1.GroupVersion, v1alpha1.DeviceParametersKind)
	}
	if err = cmp.Or(err, checkReference(&p.ConfigMap, namespace), check(p)); err != nil {
		return p, fmt.Errorf("%w: %w", ErrInvalid, err)
	}
	return p, nil
}

func advise(afterUse bool) string {
	if afterUse {
		return "only the Pool says what happens to a disk after use"
	}
	return "the parameters are devicePath, readOnly, fsType and mountPath"
}

func checkReference(ref *v1alpha1.ConfigMapReference, namespace string) error {
	if *ref == (v1alpha1.ConfigMapReference{}) {
		return nil
	}
	switch ref.Namespace = cmp.Or(ref.Namespace, namespace); {
	case len(validation.IsDNS1123Subdomain(ref.Name)) > 0:
		return fmt.Errorf("configMap.name: %.80q cannot name a ConfigMap", ref.Name)
	case namespace != "" && ref.Namespace != namespace:
		return fmt.Errorf("configMap.namespace: a claim can read only its own namespace, %q", namespace)
	case len(validation.IsDNS1123Label(ref.Namespace)) > 0:
		return errors.New("configMap.namespace: a DeviceClass must name the ConfigMap's namespace")
	}
	return nil
}

func check(p v1alpha1.DeviceParameters) error {
	if p.DevicePath != "" && (p.MountPath != "" || p.FSType != "") {
		return errors.New("devicePath is for a raw disk, and fsType and mountPath are for a formatted one; keep one kind")
	}
	if err := placement.CheckFilesystem(p.FSType); err != nil {
		return fmt.Errorf("fsType: %w", err)
	}
	return cmp.Or(checkPath("devicePath", p.DevicePath), checkPath("mountPath", p.MountPath))
}

func checkPath(field, text string) error {
	clean := path.Clean(text)
	top, _, _ := strings.Cut(strings.TrimPrefix(clean, "/"), "/")
	switch {
	case text == "":
	case len(text) > maxPath:
		return fmt.Errorf("%s: a path has at most %d bytes", field, maxPath)
	case !path.IsAbs(text) || clean == "/" || strings.TrimSuffix(text, "/") != clean || strings.ContainsAny(text, "\x00\n,"):
		return fmt.Errorf("%s: %q must be an absolute path below /, with no '..', '.', '//', comma or line break", field, text)
	case top == "proc" || top == "sys" || text == "/dev":
		return fmt.Errorf("%s: %q belongs to the container's runtime", field, text)
	}
	return nil
}

func fromData(data map[string]string) (p v1alpha1.DeviceParameters, _ error) {
	for _, key := range slices.Sorted(maps.Keys(data)) {
		switch value := strings.TrimSpace(data[key]); key {
		case "devicePath":
			p.DevicePath = value
		case "fsType":
			p.FSType = value
		case "mountPath":
			p.MountPath = value
		case "readOnly":
			if p.ReadOnly = new(value == "true"); !*p.ReadOnly && value != "false" {
				return p, errors.New("readOnly: write true or false")
			}
		default:
			return p, fmt.Errorf("unknown key %q; %s", key, advise(key == "afterUse"))
		}
	}
	return p, check(p)
}

// Merge lays over on top of base. Asking for a raw disk drops what base says of
// a formatted one, and the other way round.
func Merge(base, over v1alpha1.DeviceParameters) v1alpha1.DeviceParameters {
	switch {
	case over.DevicePath != "":
		base.FSType, base.MountPath = "", ""
	case over.FSType != "" || over.MountPath != "":
		base.DevicePath = ""
	}
	return v1alpha1.DeviceParameters{
		DevicePath: cmp.Or(over.DevicePath, base.DevicePath), ReadOnly: cmp.Or(over.ReadOnly, base.ReadOnly),
		FSType: cmp.Or(over.FSType, base.FSType), MountPath: cmp.Or(over.MountPath, base.MountPath),
	}
}

// Complete checks parameters to which nothing more will be merged, and fills in the defaults.
func Complete(p v1alpha1.DeviceParameters) (v1alpha1.DeviceParameters, error) {
	if p.MountPath != "" {
		p.FSType = cmp.Or(p.FSType, placement.Ext4)
	}
	err := check(p)
	if p.FSType != "" && p.MountPath == "" {
		err = errors.New("fsType needs a mountPath")
	}
	if err != nil {
		return p, fmt.Errorf("%w: %w", ErrInvalid, err)
	}
	p.APIVersion, p.Kind = v1alpha1.GroupVersion.String(), v1alpha1.DeviceParametersKind
	return p, nil
}
