// Package fusermount stands in for fusermount and fusermount3 in a container. It has no privilege of
// its own: it asks the node's agent, unless the container may mount anyway.
package fusermount

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/spf13/pflag"
	"golang.org/x/sys/unix"

	"berth.io/berth/internal/driver/fuse/options"
)

// invocation is what the arguments ask for.
type invocation struct {
	options                    []string
	unmount, lazy, quiet       bool
	autoUnmount, syncInit      bool
	version                    bool
	commDescriptor, mountPoint string
}

// Main takes the arguments of fusermount, and returns the exit status.
func Main(args []string, stdout, stderr io.Writer) int {
	name := filepath.Base(args[0])
	var i invocation
	flags := pflag.NewFlagSet(name, pflag.ContinueOnError)
	flags.SetOutput(stderr)
	flags.StringArrayVarP(&i.options, "options", "o", nil, "mount `options`")
	flags.BoolVarP(&i.unmount, "unmount", "u", false, "unmount")
	flags.BoolVarP(&i.lazy, "lazy", "z", false, "unmount even if the filesystem is in use")
	flags.BoolVarP(&i.quiet, "quiet", "q", false, "print no errors")
	flags.BoolVarP(&i.version, "version", "V", false, "print the version")
	flags.BoolVar(&i.autoUnmount, "auto-unmount", false, "only wait for the daemon to end, and then unmount")
	flags.BoolVar(&i.syncInit, "sync-init", false, "fail, so that libfuse asks in the older way")
	flags.StringVar(&i.commDescriptor, "comm-fd", os.Getenv("_FUSE_COMMFD"), "the `descriptor` over which the FUSE device is returned")
	err := flags.Parse(args[1:])
	switch {
	case errors.Is(err, pflag.ErrHelp), i.syncInit:
		return 1
	case i.version:
		fmt.Fprintf(stdout, "%s version: 3 (berth's stand-in)\n", name)
		return 0
	case err == nil && flags.NArg() != 1:
		err = errors.New("give exactly one mount point")
	case err == nil:
		i.mountPoint = flags.Arg(0)
		err = i.run(func(warning string) { fmt.Fprintf(stderr, "%s: %s\n", name, warning) })
	}
	if err == nil {
		return 0
	}
	if !i.quiet {
		fmt.Fprintf(stderr, "%s: %v\n", name, err)
	}
	return 1
}

func (i invocation) run(warn func(string)) error {
	path, err := filepath.Abs(i.mountPoint)
	if err != nil {
		return err
	}
	if i.unmount {
		if err := unmount(path, i.lazy); err != nil {
			return fmt.Errorf("cannot unmount %s: %w", i.mountPoint, err)
		}
		return nil
	}
	comm, err := strconv.Atoi(i.commDescriptor)
	if err != nil {
		return errors.New("only a FUSE library mounts through this program, and _FUSE_COMMFD is not set; to unmount, add -u")
	}
	if i.autoUnmount {
		return unmountAfterDaemon(comm, path)
	}
	list := strings.Join(i.options, ",")
	asked, err := options.Parse(list)
	if err != nil {
		return err
	}
	device, err := mount(path, list, asked, warn)
	if err != nil {
		return fmt.Errorf("cannot mount on %s: %w", i.mountPoint, err)
	}
	err = unix.Sendmsg(comm, []byte{0}, unix.UnixRights(device), nil, unix.MSG_NOSIGNAL)
	if err = errors.Join(err, unix.Close(device)); err != nil {
		return errors.Join(fmt.Errorf("return the FUSE device: %w", err), unmount(path, true))
	}
	if asked.AutoUnmount {
		return unmountAfterDaemon(comm, path)
	}
	return nil
}

// unmountAfterDaemon waits until the daemon's end of comm is closed, and removes the mount if that has died.
func unmountAfterDaemon(comm int, path string) error {
	// It must outlive the daemon's process group, and hold none of its pipes or directories.
	_, _ = unix.Setsid() // A group's leader is in no danger.
	signal.Ignore(unix.SIGHUP, unix.SIGINT, unix.SIGTERM)
	null, err := unix.Open(os.DevNull, unix.O_RDWR, 0)
	if err != nil {
		return err
	}
	if err := errors.Join(unix.Dup3(null, 0, 0), unix.Dup3(null, 1, 0), unix.Dup3(null, 2, 0), os.Chdir("/")); err != nil {
		return err
	}
	_, _ = io.Copy(io.Discard, os.NewFile(uintptr(comm), "comm")) // An error means the same as its end.
	err = unix.Statx(unix.AT_FDCWD, path, unix.AT_STATX_FORCE_SYNC, unix.STATX_BASIC_STATS, new(unix.Statx_t))
	if errors.Is(err, unix.ENOTCONN) || errors.Is(err, unix.ECONNABORTED) {
		return unmount(path, true)
	}
	return nil
}
