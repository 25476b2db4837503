// Package prepared finds the CDI specifications of the ResourceClaims that a node
// has prepared, and what they give by path. It never writes one.
package prepared

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"k8s.io/apimachinery/pkg/types"
	cdi "tags.cncf.io/container-device-interface/specs-go"

	"berth.io/berth/api/v1alpha1"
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
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	claims := map[types.UID]Paths{}
	for _, entry := range entries {
		claim := types.UID(strings.TrimSuffix(strings.TrimPrefix(entry.Name(), prefix), suffix))
		if File("", claim) != entry.Name() {
			continue
		}
		var spec cdi.Spec
		text, failure := os.ReadFile(File(dir, claim))
		if failure == nil {
			failure = json.Unmarshal(text, &spec)
		}
		if failure != nil {
			err = errors.Join(err, fmt.Errorf("read %s: %w", File(dir, claim), failure))
			continue
		}
		claims[claim] = pathsOf(spec)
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
