// Package registrar offers a driver to a kubelet through its plugin registry. It knows no driver's own service.
package registrar

import (
	"context"
	"errors"
	"log/slog"
	"path/filepath"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/host/kubeletdir"
)

// Serve serves services at info's Endpoint, and their registration, while body runs. Body's context ends with
// ctx, or when either server fails. Once body has returned the driver is withdrawn, and stop must then end services.
func Serve(ctx context.Context, dir kubeletdir.Dir, info *registration.PluginInfo, log *slog.Logger, services *grpc.Server, stop func(), body func(context.Context)) error {
	// The kubelet calls the services as soon as it sees the second socket.
	first, err := socket.Listen(info.Endpoint)
	if err != nil {
		return err
	}
	second, err := socket.Listen(filepath.Join(dir.PluginRegistry(), info.Name+"-reg.sock"))
	if err != nil {
		return errors.Join(err, first.Close())
	}
	registrar := grpc.NewServer()
	registration.RegisterRegistrationServer(registrar, registrant{info: info, log: log})
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return socket.ServeGRPC(context.WithoutCancel(ctx), services, first) })
	group.Go(func() error { return socket.ServeGRPC(context.WithoutCancel(ctx), registrar, second) })
	body(ctx)
	registrar.Stop()
	stop()
	return group.Wait()
}

type registrant struct {
	registration.UnimplementedRegistrationServer
	info *registration.PluginInfo
	log  *slog.Logger
}

func (r registrant) GetInfo(context.Context, *registration.InfoRequest) (*registration.PluginInfo, error) {
	return r.info, nil
}

func (r registrant) NotifyRegistrationStatus(_ context.Context, status *registration.RegistrationStatus) (*registration.RegistrationStatusResponse, error) {
	if !status.GetPluginRegistered() {
		r.log.Error("the kubelet refused a driver", "driver", r.info.Name, "error", status.GetError())
	}
	return &registration.RegistrationStatusResponse{}, nil
}
