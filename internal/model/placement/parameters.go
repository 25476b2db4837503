package placement

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/api/resource"

	"berth.io/berth/api/v1alpha1"
)

// The parameters that Kubernetes' provisioner reads or adds.
const (
	FSTypeParameter          = "csi.storage.k8s.io/fstype"
	ClaimNameParameter       = "csi.storage.k8s.io/pvc/name"
	ClaimNamespaceParameter  = "csi.storage.k8s.io/pvc/namespace"
	VolumeNameParameter      = "csi.storage.k8s.io/pv/name"
	SecretNameParameter      = "csi.storage.k8s.io/node-stage-secret-name"
	SecretNamespaceParameter = "csi.storage.k8s.io/node-stage-secret-namespace"
)

// EncryptedParameter is "true" in a StorageClass whose volumes are encrypted.
const EncryptedParameter = "encrypted"

// IOLimits caps what all pods together do to one volume. Zero is no limit.
type IOLimits = v1alpha1.IOLimits

// FromParameters returns the demand, less its name and size, that a
// StorageClass's parameters describe. A non-empty fsType outranks theirs.
func FromParameters(parameters map[string]string, block bool, fsType string) (Demand, error) {
	d := Demand{FSType: cmp.Or(fsType, parameters[FSTypeParameter], Ext4)}
	for _, key := range slices.Sorted(maps.Keys(parameters)) {
		if err := d.set(key, parameters[key]); err != nil {
			return Demand{}, err
		}
	}
	if d.Pool == "" {
		return Demand{}, fmt.Errorf("the parameter %q must name a Pool", v1alpha1.PoolParameter)
	}
	if err := CheckFilesystem(d.FSType); err != nil {
		return Demand{}, err
	}
	if block {
		d.FSType = ""
	}
	return d, nil
}

func (d *Demand) set(key, value string) (err error) {
	switch key {
	case v1alpha1.PoolParameter:
		d.Pool = value
	case ClaimNamespaceParameter:
		d.ClaimNamespace = value
	case ClaimNameParameter:
		d.ClaimName = value
	case FSTypeParameter, VolumeNameParameter, SecretNameParameter, SecretNamespaceParameter:
	case EncryptedParameter:
		if d.Encrypted = value == "true"; !d.Encrypted && value != "false" {
			err = fmt.Errorf(`the parameter %q must be "true" or "false", and is %q`, key, value)
		}
	case v1alpha1.OnDrainParameter:
		if value != v1alpha1.OnDrainMove && value != v1alpha1.OnDrainStay {
			err = fmt.Errorf("the parameter %q must be %q or %q, and is %q", key, v1alpha1.OnDrainMove, v1alpha1.OnDrainStay, value)
		}
	case v1alpha1.StandbyParameter:
		_, err = ParseStandby(fmt.Sprintf("the parameter %q", key), value)
	case "readIOPS":
		d.Limits.ReadIOPS, err = parseRate(key, value, maxIOPS)
	case "writeIOPS":
		d.Limits.WriteIOPS, err = parseRate(key, value, maxIOPS)
	case "readBytesPerSecond":
		d.Limits.ReadBytesPerSecond, err = parseRate(key, value, MaxBytes)
	case "writeBytesPerSecond":
		d.Limits.WriteBytesPerSecond, err = parseRate(key, value, MaxBytes)
	default:
		err = fmt.Errorf("unknown parameter %q: the parameters are %s, %s, %s, %s, %s, readIOPS, writeIOPS, readBytesPerSecond and writeBytesPerSecond",
			key, v1alpha1.PoolParameter, FSTypeParameter, EncryptedParameter, v1alpha1.OnDrainParameter, v1alpha1.StandbyParameter)
	}
	return err
}

// The kernel refuses a rate of 1, and counts operations in 32 bits.
const (
	minRate = 2
	maxIOPS = 1_000_000_000
)

func parseRate(key, value string, most int64) (int64, error) {
	// An exponent can take ParseQuantity for ever.
	if len(value) <= 20 && !strings.ContainsAny(value, "eE") {
		if q, err := resource.ParseQuantity(value); err == nil && Quantity(q) >= minRate && Quantity(q) <= most {
			return Quantity(q), nil
		}
	}
	return 0, fmt.Errorf(`the parameter %q must be a number from %d to %d, such as "500" or "50Mi", and is %q`, key, minRate, most, value)
}
