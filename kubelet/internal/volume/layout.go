package volume

import (
	"fmt"
	"os"
	"strings"

	"berth.io/berth/internal/base/files"
)

const (
	// Under the kubelet's directory.
	podsDir    = "pods"
	stagingDir = "plugins/kubernetes.io/csi"
	blockDir   = stagingDir + "/volumeDevices"

	// Under a pod's directory.
	volumesDir  = "volumes"
	claimsDir   = volumesDir + "/kubernetes.io~csi"
	devicesDir  = "volumeDevices/kubernetes.io~csi"
	subPathsDir = "volume-subpaths"
)

// checkName refuses a name that is not exactly one element of a path.
func checkName(what, name string) error {
	if name == "" || name == "." || name == ".." || strings.ContainsAny(name, "/\x00") {
		return fmt.Errorf("%s %q cannot name a directory", what, name)
	}
	return nil
}

// subdirectories takes a missing dir for an empty one.
func subdirectories(dir string) (names []string, err error) {
	entries, err := os.ReadDir(dir)
	for _, entry := range entries {
		if entry.IsDir() {
			names = append(names, entry.Name())
		}
	}
	return names, files.IgnoreMissing(err)
}
