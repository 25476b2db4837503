package filesystem

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/files"
)

// mountFlags are those that belong to one mount, and not to its filesystem.
const mountFlags = unix.MS_RDONLY | unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC | unix.MS_NOSYMFOLLOW |
	unix.MS_NOATIME | unix.MS_NODIRATIME | unix.MS_RELATIME | unix.MS_STRICTATIME

// BindWith shows a directory at target, with those of mount(8)'s options that a bind mount
// can have, and never with more rights than its source. The mount has them before it is attached
// there, since a later change would not reach other mount namespaces. It is prepared on scratch, an empty directory.
func BindWith(source, target, scratch string, options []string) error {
	m, err := parseOptions(options)
	if err != nil {
		return err
	}
	flags := m.flags & mountFlags
	if flags == 0 {
		return Bind(source, target)
	}
	kept, err := protectionAt(source)
	if err != nil {
		return err
	}
	var stat unix.Statfs_t
	if err := unix.Statfs(source, &stat); err != nil {
		return files.PathError("statfs", source, err)
	}
	if stat.Flags&unix.ST_RDONLY != 0 {
		kept |= unix.MS_RDONLY
	}
	if err := Bind(source, scratch); err != nil {
		return err
	}
	if err = unix.Mount("", scratch, "", unix.MS_BIND|unix.MS_REMOUNT|flags|kept, ""); err != nil {
		err = fmt.Errorf("give %s the options %q: %w", target, options, err)
	} else {
		err = Bind(scratch, target)
	}
	return errors.Join(err, Unmount(scratch))
}
