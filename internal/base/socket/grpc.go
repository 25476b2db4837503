package socket

import (
	"context"
	"errors"
	"net"

	"google.golang.org/grpc"
)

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
