package socket

import (
	"context"
	"errors"
	"net"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
)

// Endpoint is a gRPC server and the path of its socket.
type Endpoint struct {
	Server *grpc.Server
	Path   string
}

// ServePlugin serves a kubelet plugin's services and its registration while body
// runs. Body's context ends with ctx, or when either server fails, and body must
// then stop both.
func ServePlugin(ctx context.Context, services, registrar Endpoint, body func(context.Context)) error {
	// The kubelet calls the services as soon as it sees the second socket.
	first, err := Listen(services.Path)
	if err != nil {
		return err
	}
	second, err := Listen(registrar.Path)
	if err != nil {
		return errors.Join(err, first.Close())
	}
	group, ctx := errgroup.WithContext(ctx)
	for server, listener := range map[*grpc.Server]net.Listener{services.Server: first, registrar.Server: second} {
		group.Go(func() error {
			if err := server.Serve(listener); !errors.Is(err, grpc.ErrServerStopped) {
				return err
			}
			return nil
		})
	}
	body(ctx)
	return group.Wait()
}
