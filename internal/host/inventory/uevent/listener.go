package uevent

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

const (
	kernelGroup = 1 // udev repeats events on group 2
	queueBytes  = 4 << 20
	// The kernel's limit is 2 KiB of fields, after a header that holds a path.
	messageBytes = 8 << 10
)

// Listener is a subscription to the kernel's events.
type Listener struct {
	socket     *os.File
	subsystems []string
}

// Listen subscribes to the events of those subsystems, or of all if none is
// named. Events queue from now on, so listen first and scan second.
func Listen(subsystems ...string) (*Listener, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.NETLINK_KOBJECT_UEVENT)
	if err != nil {
		return nil, fmt.Errorf("open a uevent socket: %w", err)
	}
	if unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, queueBytes) != nil {
		// A short queue only makes Overflow more likely.
		_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, queueBytes)
	}
	if err := unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: kernelGroup}); err != nil {
		return nil, errors.Join(fmt.Errorf("subscribe to uevents: %w", err), unix.Close(fd))
	}
	return &Listener{socket: os.NewFile(uintptr(fd), "uevent"), subsystems: subsystems}, nil
}

// Close ends the subscription, and any call of Next.
func (l *Listener) Close() error { return l.socket.Close() }

// Next waits for an event. Overflow is delivered whatever the subsystems. After
// an error, ctx's included, the Listener is good only for Close.
func (l *Listener) Next(ctx context.Context) (Event, error) {
	defer context.AfterFunc(ctx, func() { _ = l.socket.SetReadDeadline(time.Unix(0, 1)) })()
	buffer := make([]byte, messageBytes)
	for {
		n, from, err := l.receive(buffer)
		switch {
		case ctx.Err() != nil:
			return Event{}, ctx.Err()
		case errors.Is(err, unix.ENOBUFS):
			return Event{Action: Overflow}, nil
		case err != nil:
			return Event{}, fmt.Errorf("receive a uevent: %w", err)
		}
		if event, ok := l.accept(buffer[:n], from); ok {
			return event, nil
		}
	}
}

func (l *Listener) accept(message []byte, from unix.Sockaddr) (Event, bool) {
	// Port 0 is the kernel's, and no process can bind it.
	if sender, ok := from.(*unix.SockaddrNetlink); !ok || sender.Pid != 0 {
		return Event{}, false
	}
	event, err := Parse(message)
	if err != nil {
		return Event{Action: Overflow}, true
	}
	return event, len(l.subsystems) == 0 || slices.Contains(l.subsystems, event.Subsystem)
}

func (l *Listener) receive(buffer []byte) (n int, from unix.Sockaddr, err error) {
	raw, err := l.socket.SyscallConn()
	if err != nil {
		return 0, nil, err
	}
	waitErr := raw.Read(func(fd uintptr) bool {
		n, from, err = unix.Recvfrom(int(fd), buffer, 0)
		return !errors.Is(err, unix.EAGAIN)
	})
	if waitErr != nil {
		return 0, nil, waitErr
	}
	return n, from, err
}
