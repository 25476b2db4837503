package numa

import (
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/host/namespace"
)

// maxDepth bounds the devices that may lie on top of each other.
const maxDepth = 16

// Locate returns the NUMA nodes of the hardware behind a device node, or behind the
// filesystem that holds any other path. It follows partitions, device-mapper, md and loop
// devices, and so needs nothing of a volume's driver. What sysfs does not tell has none.
func Locate(sys, path string) []int {
	return slices.Compact(slices.Sorted(slices.Values(locate(sys, path, maxDepth))))
}

func locate(sys, path string, depth int) []int {
	var stat unix.Stat_t
	if unix.Stat(path, &stat) != nil || depth == 0 {
		return nil
	}
	kind, number := "block", stat.Dev
	switch stat.Mode & unix.S_IFMT {
	case unix.S_IFCHR:
		kind, number = "char", stat.Rdev
	case unix.S_IFBLK:
		number = stat.Rdev
	default:
		if unix.Major(number) == 0 { // btrfs hides its device.
			if mount, err := namespace.Containing(path); err == nil && strings.HasPrefix(mount.Source, "/dev/") {
				return locate(sys, mount.Source, depth-1)
			}
		}
	}
	return behind(sys, fmt.Sprintf("%s/dev/%s/%d:%d", sys, kind, unix.Major(number), unix.Minor(number)), depth)
}

// behind returns the nodes of a device, by a link to its directory in sysfs.
func behind(sys, link string, depth int) (nodes []int) {
	dir, err := filepath.EvalSymlinks(link)
	if err != nil || depth == 0 {
		return nil
	}
	if files.Text(dir, "partition") != "" {
		dir = filepath.Dir(dir)
	}
	if backing := files.Text(dir, "loop/backing_file"); backing != "" {
		return locate(sys, backing, depth-1)
	}
	lower, _ := filepath.Glob(dir + "/slaves/*") // The patterns are valid.
	if parent := filepath.Dir(dir); strings.HasPrefix(filepath.Base(parent), "nvme-subsys") {
		// A namespace with several paths lies beside the links to its controllers.
		transports, _ := filepath.Glob(parent + "/nvme*/transport")
		for _, file := range transports {
			lower = append(lower, filepath.Dir(file))
		}
	}
	for _, link := range lower {
		nodes = append(nodes, behind(sys, link, depth-1)...)
	}
	for ; len(lower) == 0 && len(dir) > len(sys); dir = filepath.Dir(dir) {
		if node, err := strconv.Atoi(files.Text(dir, "numa_node")); err == nil && node >= 0 {
			return []int{node}
		}
	}
	return nodes
}
