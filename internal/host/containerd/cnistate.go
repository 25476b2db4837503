package containerd

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"berth.io/berth/internal/base/files"
)

// cniState has a directory in which CNI's library keeps a file for each sandbox, named after it,
// and so do plugins such as flannel's. They sync none.
const cniState = "/var/lib/cni"

// removeTornRecords removes those of our sandboxes that a power cut has damaged. containerd
// could never stop such a sandbox, and so its pod would never start again.
func (d *Daemon) removeTornRecords(state string) (failures error) {
	ids := d.sandboxIDs()
	paths, _ := filepath.Glob(filepath.Join(state, "*", "*")) // The pattern is valid.
	for _, path := range paths {
		if !slices.ContainsFunc(ids, func(id string) bool { return strings.Contains(filepath.Base(path), id) }) {
			continue
		}
		// What was never written is missing, or reads as zeros.
		if text, err := os.ReadFile(path); err == nil && len(bytes.Trim(text, "\x00")) == 0 {
			failures = errors.Join(failures, files.Remove(path))
		}
	}
	return failures
}
