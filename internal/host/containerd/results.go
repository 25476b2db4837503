package containerd

import (
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"berth.io/berth/internal/base/files"
)

// cniResults is where CNI's library caches each sandbox's network, as NETWORK-SANDBOX-INTERFACE. It syncs none.
const cniResults = "/var/lib/cni/results"

// removeTornResults removes those of our sandboxes that a power cut has damaged. containerd
// could never stop such a sandbox, and so its pod would never start again.
func (d *Daemon) removeTornResults(dir string) (failures error) {
	ids, _ := files.Names(filepath.Join(d.Dir, "root", criSandboxes)) // It is missing until the first pod.
	names, _ := files.Names(dir)                                      // So is this.
	for _, name := range names {
		if !slices.ContainsFunc(ids, func(id string) bool { return strings.Contains(name, "-"+id+"-") }) {
			continue
		}
		path := filepath.Join(dir, name)
		if text, err := os.ReadFile(path); err == nil && !json.Valid(text) {
			failures = errors.Join(failures, files.Remove(path))
		}
	}
	return failures
}
