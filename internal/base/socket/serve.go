package socket

import (
	"context"
	"errors"
	"net"
	"net/http"
	"time"

	"google.golang.org/grpc"
)

// drain is how long requests in progress get once a server is told to stop.
const drain = 2 * time.Second

// ServeHTTP answers on a socket at path, as Listen makes it, until ctx ends.
func ServeHTTP(ctx context.Context, path string, handler http.Handler) error {
	listener, err := Listen(path)
	if err != nil {
		return err
	}
	return Serve(ctx, listener, handler)
}

// Serve answers HTTP on listener until ctx ends, and closes it.
func Serve(ctx context.Context, listener net.Listener, handler http.Handler) error {
	server := &http.Server{Handler: handler, ReadHeaderTimeout: time.Minute}
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(listener) }()
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
	}
	grace, cancel := context.WithTimeout(context.WithoutCancel(ctx), drain)
	defer cancel()
	if server.Shutdown(grace) != nil {
		_ = server.Close() // The listener is closed already.
	}
	if err := <-failed; !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}

// ServeGRPC answers on listener until ctx ends or the server is stopped, and then returns
// nil. In every case the server has been stopped, and the listener closed.
func ServeGRPC(ctx context.Context, server *grpc.Server, listener net.Listener) error {
	defer server.Stop()
	defer context.AfterFunc(ctx, server.Stop)()
	if err := server.Serve(listener); !errors.Is(err, grpc.ErrServerStopped) {
		return err
	}
	return nil
}
