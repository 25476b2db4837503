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

// Serial tells one connection from the next that gets its number, and is 0 if none has that. It lasts only while some fusectl is mounted or open.
func (c Control) Serial(connection Connection) uint64 {
	var stat unix.Stat_t
	_ = unix.Stat(c.file(connection, "abort"), &stat) // It stays 0.
	return stat.Ino
}

// Waiting says whether a filesystem has requests that are unanswered.
func (c Control) Waiting(connection Connection) bool {
	count := files.Text(c.file(connection, "waiting"))
	return count != "" && count != "0"
}

// Abort fails all the requests of a filesystem, now and later, if confirm agrees.
// What is aborted is the filesystem that had the number before confirm was called.
func (c Control) Abort(connection Connection, confirm func() bool) (aborted bool, _ error) {
	abort, err := os.OpenFile(c.file(connection, "abort"), os.O_WRONLY, 0)
	if err != nil {
		return false, files.IgnoreMissing(err)
	}
	defer abort.Close()
	if !confirm() {
		return false, nil
	}
	_, err = abort.WriteString("1")
	return err == nil, err
}
