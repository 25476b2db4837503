// Package mountoption reads a volume's mount options as mount(8) does, and refuses those
// that no volume may have. Whether a filesystem knows an option is for the kernel to say.
package mountoption

import (
	"errors"
	"fmt"
	"slices"
	"strings"
)

// maxBytes is less than the page after which the kernel cuts options off.
const maxBytes = 4000

var (
	// idleOptions say when, how or by whom mount(8) mounts, and nothing of the filesystem. A pod sets its own propagation.
	idleOptions = strings.Fields(`defaults auto noauto nofail _netdev comment user nouser nousers noowner nogroup helper uhelper loop
		shared rshared slave rslave private rprivate unbindable runbindable`)
	// foreignOptions would bring in a device that is not the volume's.
	foreignOptions = strings.Fields("device logdev rtdev journal_dev journal_path source")
	// otherMounts make mount(8) do something else than show a device's filesystem as it is.
	otherMounts = strings.Fields(`bind rbind move remount offset sizelimit encryption
		X-mount.subdir X-mount.idmap X-mount.owner X-mount.group X-mount.mode`)
	// accessFlags impose or lift ro, noexec, nosuid and nodev.
	accessFlags = strings.Fields("ro rw noexec exec nosuid suid nodev dev user users owner group")
)

// Check refuses mount options that no volume may have.
func Check(options []string) error {
	_, err := Parse(options)
	return err
}

// Parse returns the options one by one, unless Check refuses them.
func Parse(options []string) ([]string, error) {
	list, err := split(strings.Join(options, ","))
	for _, option := range list {
		switch {
		case named(option, otherMounts), strings.HasPrefix(option, "verity."):
			return nil, fmt.Errorf("the mount option %q is not supported: berth mounts a volume's whole filesystem, as it is", option)
		case !Idle(option) && namesDevice(option):
			return nil, fmt.Errorf("the mount option %q names another device", option)
		}
	}
	return list, err
}

// Flag returns the name of an option that has the form of a flag, such as "ro" or "ro=recursive", and otherwise "".
func Flag(option string) string {
	if name, value, _ := strings.Cut(option, "="); slices.Contains([]string{"", "recursive", "vfs", "fs"}, value) {
		return name
	}
	return ""
}

// Idle reports whether an option is mount(8)'s own, which the filesystem is not to get.
func Idle(option string) bool {
	return named(option, idleOptions) || strings.HasPrefix(option, "x-") || strings.HasPrefix(option, "X-")
}

// Replace returns next, after those of old that restrict access. So only its opposite lifts a restriction.
func Replace(old, next []string) []string {
	list, _ := split(strings.Join(old, ",")) // Nothing was ever mounted with options that cannot be read.
	return append(slices.DeleteFunc(list, func(option string) bool { return !slices.Contains(accessFlags, Flag(option)) }), next...)
}

// split splits at the commas outside double quotes, which an SELinux level such as "s0:c1,c2" needs.
func split(all string) ([]string, error) {
	if len(all) > maxBytes || strings.Contains(all, "\x00") {
		return nil, fmt.Errorf("mount options are text of at most %d bytes", maxBytes)
	}
	if strings.Count(all, `"`)%2 != 0 {
		return nil, errors.New("the mount options have a double quote that is never closed")
	}
	var list []string
	start, quoted := 0, false
	for i, c := range []byte(all + ",") {
		if quoted = quoted != (c == '"'); c == ',' && !quoted {
			list, start = append(list, all[start:i]), i+1
		}
	}
	return slices.DeleteFunc(list, func(option string) bool { return option == "" }), nil
}

// namesDevice looks inside quotes too, since a filesystem splits its options at every comma.
func namesDevice(option string) bool {
	return slices.ContainsFunc(strings.Split(option, ","), func(part string) bool { return named(part, foreignOptions) })
}

func named(option string, names []string) bool {
	name, _, _ := strings.Cut(option, "=")
	return slices.Contains(names, name)
}
