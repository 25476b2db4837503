package filesystem

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/files"
)

// maxOptionBytes is less than the page after which the kernel cuts options off.
const maxOptionBytes = 4000

// flagOptions are those that the kernel takes as flags, not as text. Each sets some bits, or clears them.
var flagOptions = map[string]struct{ set, clear uintptr }{
	"ro": {set: unix.MS_RDONLY}, "rw": {clear: unix.MS_RDONLY},
	"nosuid": {set: unix.MS_NOSUID}, "suid": {clear: unix.MS_NOSUID},
	"nodev": {set: unix.MS_NODEV}, "dev": {clear: unix.MS_NODEV},
	"noexec": {set: unix.MS_NOEXEC}, "exec": {clear: unix.MS_NOEXEC},
	"sync": {set: unix.MS_SYNCHRONOUS}, "async": {clear: unix.MS_SYNCHRONOUS}, "dirsync": {set: unix.MS_DIRSYNC},
	"noatime": {set: unix.MS_NOATIME}, "atime": {clear: unix.MS_NOATIME},
	"nodiratime": {set: unix.MS_NODIRATIME}, "diratime": {clear: unix.MS_NODIRATIME},
	"relatime": {set: unix.MS_RELATIME}, "norelatime": {clear: unix.MS_RELATIME},
	"strictatime": {set: unix.MS_STRICTATIME}, "nostrictatime": {clear: unix.MS_STRICTATIME},
	"lazytime": {set: unix.MS_LAZYTIME}, "nolazytime": {clear: unix.MS_LAZYTIME},
	"iversion": {set: unix.MS_I_VERSION}, "noiversion": {clear: unix.MS_I_VERSION},
	"mand": {set: unix.MS_MANDLOCK}, "nomand": {clear: unix.MS_MANDLOCK},
	"silent": {set: unix.MS_SILENT}, "loud": {clear: unix.MS_SILENT},
	"nosymfollow": {set: unix.MS_NOSYMFOLLOW}, "symfollow": {clear: unix.MS_NOSYMFOLLOW},
	// These let ordinary users mount, and mount(8) adds the flags that make that safe.
	"user": {set: protectiveFlags}, "users": {set: protectiveFlags},
	"owner": {set: unix.MS_NOSUID | unix.MS_NODEV}, "group": {set: unix.MS_NOSUID | unix.MS_NODEV},
}

var (
	// idleOptions say when, how or by whom mount(8) mounts, and nothing of the filesystem. A pod sets its own propagation.
	idleOptions = strings.Fields(`defaults auto noauto nofail _netdev comment user nouser nousers noowner nogroup helper uhelper loop
		shared rshared slave rslave private rprivate unbindable runbindable`)
	// foreignOptions would bring in a device that is not the volume's.
	foreignOptions = strings.Fields("device logdev rtdev journal_dev journal_path source")
	// otherMounts make mount(8) do something else than show a device's filesystem as it is.
	otherMounts = strings.Fields(`bind rbind move remount offset sizelimit encryption
		X-mount.subdir X-mount.idmap X-mount.owner X-mount.group X-mount.mode`)
	// selinuxOptions and smackOptions are for those security modules. Without its module, the kernel refuses each.
	selinuxOptions = strings.Fields("context fscontext defcontext rootcontext seclabel")
	smackOptions   = strings.Fields("smackfsdef smackfsfloor smackfshat smackfsroot smackfstransmute")
)

// mountArguments is what mount(2) takes.
type mountArguments struct {
	flags uintptr
	data  []string
}

// CheckOptions refuses mount options that no volume may have.
func CheckOptions(options []string) error {
	_, err := parseOptions(options)
	return err
}

// parseOptions reads options as mount(8) does: a later one overrides an earlier, and those that are its own go no further.
func parseOptions(options []string) (m mountArguments, _ error) {
	list, err := splitOptions(strings.Join(options, ","))
	if err != nil {
		return m, err
	}
	for _, option := range list {
		name, value, _ := strings.Cut(option, "=")
		switch flag, isFlag := flagOptions[name]; {
		case isFlag && slices.Contains([]string{"", "recursive", "vfs", "fs"}, value):
			m.flags = m.flags&^flag.clear | flag.set
		case slices.Contains(otherMounts, name), strings.HasPrefix(name, "verity."):
			return m, fmt.Errorf("the mount option %q is not supported: berth mounts a volume's whole filesystem, as it is", option)
		case slices.Contains(idleOptions, name), strings.HasPrefix(name, "x-"), strings.HasPrefix(name, "X-"):
		case namesDevice(option):
			return m, fmt.Errorf("the mount option %q names another device", option)
		default:
			m.data = append(m.data, option)
		}
	}
	return m, nil
}

// splitOptions splits at the commas outside double quotes, which an SELinux level such as "s0:c1,c2" needs.
func splitOptions(all string) ([]string, error) {
	if len(all) > maxOptionBytes || strings.Contains(all, "\x00") {
		return nil, fmt.Errorf("mount options are text of at most %d bytes", maxOptionBytes)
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

// withoutIdleLabels drops the options of security modules that are not in force, as mount(8) does.
// It goes by proc, since a container seldom has the modules' own filesystems mounted.
func withoutIdleLabels(data []string, proc string) []string {
	known := strings.Fields(files.Text(proc, "filesystems"))
	// Until a policy is loaded, every process has the label "kernel".
	selinux := slices.Contains(known, "selinuxfs") && strings.TrimRight(files.Text(proc, "self/attr/current"), "\x00") != "kernel"
	return slices.DeleteFunc(data, func(option string) bool {
		return named(option, selinuxOptions) && !selinux || named(option, smackOptions) && !slices.Contains(known, "smackfs")
	})
}
