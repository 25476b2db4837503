// Package apparmor says what the machine's AppArmor can do. It never loads or changes a profile.
package apparmor

import (
	"errors"
	"slices"
	"strings"

	"berth.io/berth/internal/base/files"
)

const securityDir = "/sys/kernel/security/apparmor"

var (
	errDisabled = errors.New("AppArmor is not enabled on the host")
	// ErrNoParser means that the kernel has AppArmor, and a runtime runs containers without it all the same.
	ErrNoParser = errors.New("/sbin/apparmor_parser is missing; install the package apparmor, and then stop the node and start it again")
)

// Usable says why a container runtime cannot enforce profiles, or returns nil.
func Usable() error {
	switch {
	case files.Text("/sys/module/apparmor/parameters/enabled") != "Y" || !files.Exists(securityDir):
		return errDisabled
	case !files.Exists("/sbin/apparmor_parser"):
		return ErrNoParser
	}
	return nil
}

// OnlyNames reports whether the profile of that name is loaded and restricts nothing, and we have
// no profile either. A program that we start is then no less confined without it.
func OnlyNames(profile string) bool {
	return files.Text("/proc/self/attr/apparmor/current") == "unconfined" &&
		slices.Contains(strings.Split(files.Text(securityDir, "profiles"), "\n"), profile+" (unconfined)")
}
