package inventory

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/files"
)

// claimPatience is how long multipathd gets to claim a new path. It may wait for a second one, and udev then marks neither.
const claimPatience = 5 * time.Second

// markAwaited flags the drives that multipathd may be about to claim. Even a probe of one
// would fail its map. It goes by the /run of the first process, since a container has its own.
func (r *reader) markAwaited(devices []*device) {
	run := filepath.Join(r.host.Proc, "1/root/run")
	_, stopped := os.Stat(filepath.Join(run, "multipathd.pid"))
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &now) // Every kernel has this clock.
	for _, d := range devices {
		if d.Kind != Drive || d.Multipath || d.Fault != "" || len(d.Holders) > 0 {
			continue
		}
		entry := readUdevEntry(filepath.Join(run, "udev/data", "b"+d.Number.String()))
		switch {
		case entry.multipathPath:
			d.Awaited = "udev has marked " + d.Path + " as a path of a multipath disk, and multipathd has yet to make its map"
		case stopped != nil || d.Identity != ByWWID:
		case entry.since == 0:
			d.Awaited = "udev has yet to tell whether multipathd claims " + d.Path
		case time.Duration(now.Nano())-entry.since < claimPatience:
			d.Awaited = d.Path + " is new, and multipathd may yet claim it"
		}
	}
	for _, d := range devices {
		if d.Kind == Partition {
			d.Awaited = r.seen[d.below[0]].Awaited
		}
	}
}

// udevEntry is part of what udev's database says of a device.
type udevEntry struct {
	// since is the monotonic time at which udev first finished with it, or zero if it has yet to.
	since         time.Duration
	multipathPath bool
}

func readUdevEntry(path string) (entry udevEntry) {
	for line := range strings.SplitSeq(files.Text(path), "\n") {
		if text, ok := strings.CutPrefix(line, "I:"); ok {
			microseconds, _ := strconv.ParseInt(text, 10, 64)
			entry.since = time.Duration(microseconds) * time.Microsecond
		}
		entry.multipathPath = entry.multipathPath || line == "E:DM_MULTIPATH_DEVICE_PATH=1"
	}
	return entry
}
