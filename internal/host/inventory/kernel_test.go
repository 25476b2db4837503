//go:build root

package inventory

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/testbed"
)

func subscribe(t *testing.T) *os.File {
	socket, err := openUevents()
	testbed.Check(t, err)
	t.Cleanup(func() { _ = socket.Close() })
	return socket
}

// awaitChange also proves that gather ends with its context.
func awaitChange(t *testing.T, socket *os.File, wanted func(names map[string]bool, lost bool) bool) {
	heard := newChanges()
	defer async.Start(t.Context(), func(ctx context.Context) { _ = heard.gather(ctx, socket) })()
	testbed.Eventually(t, func() error {
		if !wanted(heard.take()) {
			return errors.New("no such uevent has come")
		}
		return nil
	})
}

func TestAttachingADiskIsHeard(t *testing.T) {
	socket := subscribe(t)
	name := filepath.Base(testbed.NewDisk(t, 1<<20).Path)
	awaitChange(t, socket, func(names map[string]bool, _ bool) bool { return names[name] })
}

func TestLostUeventsAreReported(t *testing.T) {
	socket := subscribe(t)
	raw, err := socket.SyscallConn()
	testbed.Check(t, err)
	var shrinkErr error
	err = raw.Control(func(fd uintptr) { shrinkErr = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVBUF, 0) })
	testbed.Check(t, err, shrinkErr)
	for range 5 {
		testbed.NewDisk(t, 1<<20).Detach(t)
	}
	awaitChange(t, socket, func(_ map[string]bool, lost bool) bool { return lost })
}
