package blockdev

import (
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"berth.io/berth/internal/base/files"
)

const (
	// udevPatience is how long udev gets to finish with a device, after which it counts as any other user.
	udevPatience = 10 * time.Second
	udevPoll     = 20 * time.Millisecond
)

// onlyUdev says whether there are processes, and each is udev, a program that its rules run, or gone by now.
func (h Host) onlyUdev(processes []Process) bool {
	return len(processes) > 0 && !slices.ContainsFunc(processes, func(p Process) bool { return !h.underUdev(p) })
}

func (h Host) underUdev(p Process) bool {
	// A rule's program is a child of a worker, and may be a script.
	const generations = 4
	pid := strconv.Itoa(p.PID)
	for range generations {
		dir := filepath.Join(h.Proc, pid)
		// One that has ended has no name, and the next look does not find it.
		if slices.Contains([]string{"systemd-udevd", "(udev-worker)", "udevd", ""}, files.Text(dir, "comm")) {
			return true
		}
		_, rest, _ := strings.Cut(files.Text(dir, "status"), "\nPPid:\t")
		if pid, _, _ = strings.Cut(rest, "\n"); pid == "0" {
			break
		}
	}
	return false
}
