//go:build root

package uevent

import (
	"context"
	"errors"
	"path/filepath"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m) }

func listen(t *testing.T, subsystems ...string) *Listener {
	l, err := Listen(subsystems...)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = l.Close() })
	return l
}

func await(t *testing.T, l *Listener, want Event) {
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	for {
		got, err := l.Next(ctx)
		if err != nil {
			t.Fatalf("waiting for %+v: %v", want, err)
		}
		if got == want {
			return
		}
	}
}

func TestAttachingADiskIsHeard(t *testing.T) {
	l := listen(t, "block")
	name := filepath.Base(testbed.NewDisk(t, 1<<20).Path)
	await(t, l, Event{Change, "/devices/virtual/block/" + name, "block", name})
}

func TestLostEventsAreReported(t *testing.T) {
	l := listen(t, "none")
	raw, err := l.socket.SyscallConn()
	if err != nil {
		t.Fatal(err)
	}
	var shrinkErr error
	err = raw.Control(func(fd uintptr) { shrinkErr = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVBUF, 0) })
	if err := errors.Join(err, shrinkErr); err != nil {
		t.Fatal(err)
	}
	for range 5 {
		testbed.NewDisk(t, 1<<20).Detach(t)
	}
	await(t, l, Event{Action: Overflow})
}

func TestNextEndsWithItsContextOrOnClose(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
	defer cancel()
	if _, err := listen(t, "none").Next(ctx); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("got %v", err)
	}
	l := listen(t, "none")
	time.AfterFunc(10*time.Millisecond, func() { _ = l.Close() })
	if e, err := l.Next(t.Context()); err == nil {
		t.Errorf("got %+v after Close", e)
	}
}
