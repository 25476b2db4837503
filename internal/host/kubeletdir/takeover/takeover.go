// Package takeover finds the pods that another kubelet has left running. berth's
// kubelet would start each a second time on the same volumes, or remove its files
// beneath it. The package only reads.
package takeover

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/prometheus/procfs"

	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/kubeletdir"
)

// namedPods is how many pods one message names.
const namedPods = 3

// Refusal returns the error for those pods of another kubelet, which run in that place, or nil if there are none.
func Refusal(pods []string, place string) error {
	if len(pods) == 0 {
		return nil
	}
	names := units.List(slices.Sorted(slices.Values(pods)), namedPods)
	return fmt.Errorf("another kubelet's pods are still running %s (%s), and berth cannot take them over: "+
		"start that kubelet and drain the node, then disable it and reboot, or stop it and run \"crictl rmp --all --force\"", place, names)
}

// Check fails if a container, of any runtime, uses the directory of a pod that
// a kubelet which is not berth's made in dir, and no kubelet serves dir any more.
func Check(ctx context.Context, dir kubeletdir.Dir) error {
	foreign, err := foreignPods(string(dir))
	if err != nil || len(foreign) == 0 {
		return err
	}
	processes, err := procfs.AllProcs()
	if err != nil {
		return fmt.Errorf("look for another kubelet's pods: %w", err)
	}
	running := map[string]bool{}
	for _, p := range processes {
		mounts, _ := p.MountInfo() // A process that has ended has none.
		for _, m := range mounts {
			// A subPath is mounted within its pod's directory, and stays there when the containers have gone.
			if uid := podOf(m.Root); foreign[uid] && podOf(m.MountPoint) != uid {
				running[uid] = true
			}
		}
	}
	if len(running) == 0 || socket.Live(ctx, dir.DevicePluginSocket()) {
		return nil
	}
	return Refusal(slices.Collect(maps.Keys(running)), "from "+string(dir))
}

// foreignPods returns the UIDs of the pods that lack both files which berth's kubelet makes before a sandbox.
func foreignPods(dir string) (map[string]bool, error) {
	entries, err := os.ReadDir(filepath.Join(dir, "pods"))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("look for another kubelet's pods: %w", err)
	}
	foreign := map[string]bool{}
	for _, entry := range entries {
		if uid := entry.Name(); !files.Exists(dir, "pods", uid, "pod.json") && !files.Exists(dir, "pod-logs", uid) {
			foreign[uid] = true
		}
	}
	return foreign, nil
}

// podOf returns the UID in a path that lies within a pod's directory, or "".
func podOf(path string) string {
	parts := strings.Split(path, "/")
	for i := len(parts) - 3; i >= 0; i-- {
		if parts[i] == "pods" {
			return parts[i+1]
		}
	}
	return ""
}
