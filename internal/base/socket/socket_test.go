package socket_test

import (
	"context"
	"path/filepath"
	"strings"
	"testing"

	"berth.io/berth/internal/base/socket"
)

func TestAPathPastTheKernelLimitServes(t *testing.T) {
	path := filepath.Join(t.TempDir(), strings.Repeat("long name ", 20), "x.sock")
	l, err := socket.Listen(path)
	if err != nil {
		t.Fatal(err)
	}
	if !socket.Live(t.Context(), path) {
		t.Error("the socket does not answer")
	}
	if err := l.Close(); err != nil {
		t.Fatal(err)
	}
	if socket.Live(t.Context(), path) {
		t.Error("the socket answers after Close")
	}
}

func TestASocketIsLiveToACallerThatIsStopping(t *testing.T) {
	path := filepath.Join(t.TempDir(), "x.sock")
	l, err := socket.Listen(path)
	if err != nil {
		t.Fatal(err)
	}
	defer l.Close()
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if !socket.Live(ctx, path) {
		t.Error("the socket passes for dead")
	}
}

func TestClosingLeavesASuccessorsSocket(t *testing.T) {
	path := filepath.Join(t.TempDir(), "x.sock")
	old, err := socket.Listen(path)
	if err != nil {
		t.Fatal(err)
	}
	successor, err := socket.Listen(path)
	if err != nil {
		t.Fatal(err)
	}
	defer successor.Close()
	if err := old.Close(); err != nil {
		t.Fatal(err)
	}
	if !socket.Live(t.Context(), path) {
		t.Error("closing the old listener removed the new socket")
	}
}
