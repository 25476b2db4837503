// Package fusectl looks at the kernel's FUSE connections, and aborts them. It asks nothing of a FUSE daemon.
package fusectl

import (
	"fmt"
	"os"
	"strconv"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/files"
)

// IsFUSE says whether a daemon serves the mount.
func IsFUSE(m *mountinfo.Info) bool {
	kind, _, _ := strings.Cut(m.FSType, ".")
	return kind == "fuse" || kind == "fuseblk"
}

// Connection is the kernel's number for a FUSE filesystem. It passes to another once the filesystem has gone.
type Connection uint32

// ByDevice returns the connection of the filesystem with that device number.
func ByDevice[T int | uint32](major, minor T) Connection { return Connection(major<<20 | minor) }

// Of returns the connection of a mount's filesystem.
func Of(m *mountinfo.Info) Connection { return ByDevice(m.Major, m.Minor) }

func (c Connection) String() string { return strconv.FormatUint(uint64(c), 10) }

// Control is the fusectl filesystem.
type Control struct{ root int }

// Open makes a mount that is attached nowhere, since the machine or the agent's container may have none.
func Open() (Control, error) {
	setup, err := unix.Fsopen("fusectl", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return Control{}, fmt.Errorf("open fusectl: %w", err)
	}
	defer unix.Close(setup)
	if err := unix.FsconfigCreate(setup); err != nil {
		return Control{}, fmt.Errorf("open fusectl: %w", err)
	}
	root, err := unix.Fsmount(setup, unix.FSMOUNT_CLOEXEC, 0)
	if err != nil {
		return Control{}, fmt.Errorf("mount fusectl: %w", err)
	}
	return Control{root}, nil
}

// Close ends the mount.
func (c Control) Close() error { return unix.Close(c.root) }

func (c Control) file(connection Connection, name string) string {
	return files.ByDescriptor(c.root) + "/" + connection.String() + "/" + name
}

// Exists says whether any filesystem has that number, mounted or not.
func (c Control) Exists(connection Connection) bool { return files.Exists(c.file(connection, "abort")) }

// AbortIfWaiting fails all the requests of a filesystem, if it has any that are unanswered and confirm
// agrees. What is aborted is the filesystem that had the number before confirm was called.
func (c Control) AbortIfWaiting(connection Connection, confirm func() bool) (aborted bool, _ error) {
	abort, err := os.OpenFile(c.file(connection, "abort"), os.O_WRONLY, 0)
	if err != nil {
		return false, files.IgnoreMissing(err)
	}
	defer abort.Close()
	waiting, err := os.ReadFile(c.file(connection, "waiting"))
	if err != nil || strings.TrimSpace(string(waiting)) == "0" || !confirm() {
		return false, files.IgnoreMissing(err)
	}
	_, err = abort.WriteString("1")
	return err == nil, err
}
