// Package prepared finds the CDI specifications of the ResourceClaims that a node
// has prepared, and what they give by path. It never writes one.
package prepared

import (
	"errors"
	"path/filepath"
	"strings"

	"k8s.io/apimachinery/pkg/types"
	cdi "tags.cncf.io/container-device-interface/specs-go"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/files"
)

const (
	prefix = v1alpha1.DRADriverName + "-claim_"
	suffix = ".json"
)

// File returns the path of a claim's specification.
func File(dir string, claim types.UID) string { return filepath.Join(dir, prefix+string(claim)+suffix) }

// Paths are the host's paths that a claim's containers get, less those of a Pool's raw disks.
type Paths struct{ Nodes, Mounts []string }

// Read returns the Paths of each claim whose specification in dir can be read, also when it fails.
func Read(dir string) (map[types.UID]Paths, error) {
	names, err := files.Names(dir)
	claims, err := map[types.UID]Paths{}, files.IgnoreMissing(err)
	for _, name := range names {
		claim := types.UID(strings.TrimSuffix(strings.TrimPrefix(name, prefix), suffix))
		if File("", claim) != name {
			continue
		}
		spec, failure := files.ReadJSON[cdi.Spec](File(dir, claim))
		if err = errors.Join(err, failure); failure == nil {
			claims[claim] = pathsOf(spec)
		}
	}
	return claims, err
}

func pathsOf(spec cdi.Spec) (paths Paths) {
	for _, device := range spec.Devices {
		for _, node := range device.ContainerEdits.DeviceNodes {
			if node != nil && node.Type == "" { // Only a raw disk has a type.
				paths.Nodes = append(paths.Nodes, node.HostPath)
			}
		}
		for _, mount := range device.ContainerEdits.Mounts {
			if mount != nil {
				paths.Mounts = append(paths.Mounts, mount.HostPath)
			}
		}
	}
	return paths
}
