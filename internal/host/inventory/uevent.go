package inventory

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/host/blockdev"
)

// A uevent is the kernel's word that a device came, went or changed. It is only a hint to look at sysfs
// again: it comes before udev's links, may be lost, and does not reach a network namespace that a user namespace owns.
const (
	kernelGroup = 1 // udev repeats events on group 2
	queueBytes  = 4 << 20
	// The kernel's limit is 2 KiB of fields, after a header that holds a path.
	messageBytes = 8 << 10
)

// openUevents subscribes to uevents. They queue from now on, so open first and scan second.
func openUevents() (*os.File, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.NETLINK_KOBJECT_UEVENT)
	if err != nil {
		return nil, fmt.Errorf("open a uevent socket: %w", err)
	}
	if unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, queueBytes) != nil {
		// A short queue only makes a loss more likely.
		_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, queueBytes)
	}
	if err := unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: kernelGroup}); err != nil {
		return nil, errors.Join(fmt.Errorf("subscribe to uevents: %w", err), unix.Close(fd))
	}
	return os.NewFile(uintptr(fd), "uevent"), nil
}

// parseUevent decodes "action@devpath", then KEY=value fields, each ended by a zero byte.
func parseUevent(message []byte) (subsystem, name string, ok bool) {
	header, fields, _ := strings.Cut(string(message), "\x00")
	var action, devPath string
	for field := range strings.SplitSeq(fields, "\x00") {
		switch key, value, _ := strings.Cut(field, "="); key {
		case "ACTION":
			action = value
		case "DEVPATH":
			devPath = value
		case "SUBSYSTEM":
			subsystem = value
		}
	}
	return subsystem, path.Base(devPath), action != "" && path.IsAbs(devPath) && header == action+"@"+devPath
}

// changes is what uevents have said of block devices since the last scan.
type changes struct {
	wake  chan struct{}
	mu    sync.Mutex
	names map[string]bool
	// lost says that uevents were lost or unreadable, so that anything may have changed.
	lost bool
}

func newChanges() *changes { return &changes{wake: make(chan struct{}, 1), names: map[string]bool{}} }

// gather reads uevents until ctx ends or the socket fails.
func (c *changes) gather(ctx context.Context, socket *os.File) error {
	raw, err := socket.SyscallConn()
	if err != nil {
		return err
	}
	defer context.AfterFunc(ctx, func() { _ = socket.SetReadDeadline(time.Unix(0, 1)) })()
	for buffer := make([]byte, messageBytes); ; {
		var n int
		var from unix.Sockaddr
		waitErr := raw.Read(func(fd uintptr) bool {
			n, from, err = unix.Recvfrom(int(fd), buffer, 0)
			return !errors.Is(err, unix.EAGAIN)
		})
		switch err := cmp.Or(waitErr, err); {
		case errors.Is(err, unix.ENOBUFS):
			c.add("", true)
		case err != nil:
			return fmt.Errorf("receive a uevent: %w", err)
		default:
			c.receive(buffer[:n], from)
		}
	}
}

// receive never believes a process, udev included. Port 0 is the kernel's, and no process can bind it.
func (c *changes) receive(message []byte, from unix.Sockaddr) {
	if sender, ok := from.(*unix.SockaddrNetlink); !ok || sender.Pid != 0 {
		return
	}
	subsystem, name, ok := parseUevent(message)
	// Private loop devices are berth's own volumes and their guards. A scan for each would make staging cost in proportion to all of them.
	if _, private := blockdev.LoopIndex(name); !ok || subsystem == "block" && !private {
		c.add(name, !ok)
	}
}

func (c *changes) add(name string, lost bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.names[name], c.lost = true, c.lost || lost
	async.Wake(c.wake)
}

func (c *changes) take() (names map[string]bool, lost bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	names, lost = c.names, c.lost
	c.names, c.lost = map[string]bool{}, false
	return names, lost
}
