package blockdev

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"

	"github.com/moby/sys/mountinfo"
)

// RunningPods returns, by pod UID, the root directory of each container that has
// a process. It knows a container by the files that a kubelet binds into it from
// its pod's directory. Absence proves nothing without the host's PID namespace.
func (h Host) RunningPods() map[string][]string {
	pods, seen := map[string][]string{}, map[string]bool{}
	processes, _ := filepath.Glob(filepath.Join(h.Proc, "[0-9]*"))
	for _, dir := range processes {
		namespace, err := os.Readlink(filepath.Join(dir, "ns/mnt"))
		if err != nil || seen[namespace] {
			continue
		}
		table, err := os.ReadFile(filepath.Join(dir, "mountinfo"))
		if err != nil {
			continue
		}
		seen[namespace] = true
		if pod := podOf(table); pod != "" {
			pods[pod] = append(pods[pod], filepath.Join(dir, "root"))
		}
	}
	return pods
}

func podOf(table []byte) string {
	const pods = "/pods/"
	mounts, _ := mountinfo.GetMountsFromReader(bytes.NewReader(table), nil)
	for _, m := range mounts {
		at := strings.LastIndex(m.Root, pods)
		if at < 0 || strings.Contains(m.Mountpoint, pods) {
			continue
		}
		if pod, file, _ := strings.Cut(m.Root[at+len(pods):], "/"); file == "etc-hosts" || strings.HasPrefix(file, "containers/") {
			return pod
		}
	}
	return ""
}
