package testbed

import (
	"context"
	"testing"

	"google.golang.org/grpc"

	"berth.io/berth/internal/base/socket"
)

// ServeGRPC serves on a Unix socket until the test ends or the server is stopped.
func ServeGRPC(t testing.TB, server *grpc.Server, path string) {
	t.Helper()
	listener, err := socket.Listen(path)
	Check(t, err)
	Background(t, func(context.Context) { _ = server.Serve(listener) }) // It fails if it was stopped first.
	t.Cleanup(server.Stop)
}

// Background runs task until the test ends. stop ends it sooner, and waits for it.
func Background(t testing.TB, task func(context.Context)) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	ended := make(chan struct{})
	go func() { defer close(ended); task(ctx) }()
	stop = func() { cancel(); <-ended }
	t.Cleanup(stop)
	return stop
}
