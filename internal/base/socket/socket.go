// Package socket listens on and dials Unix sockets at paths of any length.
// It never opens a network port.
package socket

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"

	"berth.io/berth/internal/base/files"
)

const (
	// maxPath is the longest path that fits a sockaddr_un.
	maxPath = 107
	// maxMessage fits the pod and device lists of a full node, which pass
	// gRPC's default of 4 MiB.
	maxMessage = 16 << 20
)

// WithShortPath calls use with a name for path that fits a socket address.
// The name also works in child processes, and only until use returns.
func WithShortPath(path string, use func(short string) error) error {
	if len(path) <= maxPath {
		return use(path)
	}
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	defer dir.Close()
	return use(fmt.Sprintf("/proc/%d/fd/%d/%s", os.Getpid(), dir.Fd(), filepath.Base(path)))
}

// Listen serves a socket at path that only its owner can reach, replacing
// whatever socket is there. Closing it removes the file, unless another
// listener has taken the path since.
func Listen(path string) (net.Listener, error) {
	if err := os.MkdirAll(filepath.Dir(path), 0o750); err != nil {
		return nil, err
	}
	if err := files.Remove(path); err != nil {
		return nil, err
	}
	l := &listener{path: path}
	err := WithShortPath(path, func(short string) (err error) {
		l.UnixListener, err = net.ListenUnix("unix", &net.UnixAddr{Name: short, Net: "unix"})
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("listen on %s: %w", path, err)
	}
	l.SetUnlinkOnClose(false)
	if l.file, err = os.Lstat(path); err == nil {
		err = os.Chmod(path, 0o600)
	}
	if err != nil {
		return nil, errors.Join(err, l.UnixListener.Close())
	}
	return l, nil
}

type listener struct {
	*net.UnixListener
	path   string
	file   fs.FileInfo
	unlink sync.Once
}

func (l *listener) Close() error {
	// The open socket keeps its inode in use, so the comparison comes before the close.
	l.unlink.Do(func() {
		if now, err := os.Lstat(l.path); err == nil && os.SameFile(now, l.file) {
			_ = os.Remove(l.path) // The next Listen replaces a leftover.
		}
	})
	return l.UnixListener.Close()
}

// Dial connects to the socket at path.
func Dial(ctx context.Context, path string) (conn net.Conn, err error) {
	err = WithShortPath(path, func(short string) error {
		conn, err = new(net.Dialer).DialContext(ctx, "unix", short)
		return err
	})
	return conn, err
}

// Live reports whether a process accepts connections at path. It does not block, so
// it answers even once ctx has ended: a berth that is told to stop must still find what runs.
func Live(ctx context.Context, path string) bool {
	conn, err := Dial(context.WithoutCancel(ctx), path)
	if err == nil {
		_ = conn.Close()
	}
	return err == nil
}

// GRPC returns a client for the gRPC server at path. It connects on first use,
// and reconnects within a second of a server's return.
func GRPC(path string) (*grpc.ClientConn, error) {
	return grpc.NewClient("passthrough:///localhost",
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return Dial(ctx, path) }),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 10 * time.Millisecond, Multiplier: 1.6, MaxDelay: time.Second},
			MinConnectTimeout: 20 * time.Second,
		}),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxMessage)),
	)
}

// HTTPTransport sends every request to the socket at path.
func HTTPTransport(path string) *http.Transport {
	return &http.Transport{
		DialContext:       func(ctx context.Context, _, _ string) (net.Conn, error) { return Dial(ctx, path) },
		DisableKeepAlives: true,
	}
}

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
