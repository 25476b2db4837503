package mounts

import (
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
)

// HoldsLabels reports whether the filesystem that is mounted at path keeps an SELinux label
// for each file. None does without SELinux, or if it is mounted with one label for all.
func HoldsLabels(path string) bool {
	dir, _ := filepath.EvalSymlinks(filepath.Dir(path)) // Nothing is mounted in one that is missing.
	found, _ := mountinfo.GetMounts(mountinfo.SingleEntryFilter(filepath.Join(dir, filepath.Base(path))))
	return len(found) > 0 && holdsLabels(found[0].VFSOptions)
}

func holdsLabels(options string) bool {
	return slices.Contains(strings.Split(options, ","), "seclabel") && !strings.Contains(options, ",context=")
}
