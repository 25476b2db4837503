package filesystem

import (
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/host/selinux"
	"berth.io/berth/internal/model/mountoption"
)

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
	// selinuxOptions and smackOptions are for those security modules. Without its module, the kernel refuses each.
	selinuxOptions = strings.Fields("context fscontext defcontext rootcontext seclabel")
	smackOptions   = strings.Fields("smackfsdef smackfsfloor smackfshat smackfsroot smackfstransmute")
)

// mountArguments is what mount(2) takes.
type mountArguments struct {
	flags uintptr
	data  []string
}

// parseOptions reads options as mount(8) does: a later one overrides an earlier, and those that are its own go no further.
func parseOptions(options []string) (m mountArguments, _ error) {
	list, err := mountoption.Parse(options)
	for _, option := range list {
		if flag, isFlag := flagOptions[mountoption.Flag(option)]; isFlag {
			m.flags = m.flags&^flag.clear | flag.set
		} else if !mountoption.Idle(option) {
			m.data = append(m.data, option)
		}
	}
	return m, err
}

// withoutIdleLabels drops the options of security modules that are not in force, as mount(8) does.
// It goes by proc, since a container seldom has the modules' own filesystems mounted.
func withoutIdleLabels(data []string, proc string) []string {
	hasSELinux, hasSmack := selinux.Enabled(proc), slices.Contains(strings.Fields(files.Text(proc, "filesystems")), "smackfs")
	return slices.DeleteFunc(data, func(option string) bool {
		name, _, _ := strings.Cut(option, "=")
		return slices.Contains(selinuxOptions, name) && !hasSELinux || slices.Contains(smackOptions, name) && !hasSmack
	})
}
