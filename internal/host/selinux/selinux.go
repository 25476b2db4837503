// Package selinux says whether the machine has SELinux. It never labels anything.
package selinux

import (
	"slices"
	"strings"

	"berth.io/berth/internal/base/files"
)

// Enabled reports whether a policy is loaded. It goes by proc, since a container seldom has selinuxfs mounted.
func Enabled(proc string) bool {
	// Until a policy is loaded, every process has the label "kernel".
	return slices.Contains(strings.Fields(files.Text(proc, "filesystems")), "selinuxfs") &&
		strings.TrimRight(files.Text(proc, "self/attr/current"), "\x00") != "kernel"
}
