package registry

import (
	"cmp"
	"context"
	"fmt"
	"time"

	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/base/logonce"
	"berth.io/berth/internal/base/socket"
)

const (
	callTimeout = 10 * time.Second
	// A socket appears just before its server listens, so the first retry is quick.
	firstRetry = 5 * time.Millisecond
	lastRetry  = 30 * time.Second
	// quietRetries is how long a pause grows before a failure is worth a warning.
	quietRetries = 500 * time.Millisecond
)

// serve keeps the plugin at path registered until ctx ends.
func (w *watch) serve(ctx context.Context, path string) {
	var failures logonce.Filter
	for pause := firstRetry; ctx.Err() == nil; pause = min(2*pause, lastRetry) {
		plugin, handler, err := w.handshake(ctx, path)
		if err == nil {
			w.log.Debug("plugin registered", "plugin", plugin.Name, "socket", path)
			<-ctx.Done()
			handler.Deregister(plugin)
			return
		}
		if pause > quietRetries && ctx.Err() == nil && failures.Fresh(err) {
			w.log.Warn("plugin is not registered; retrying", "socket", path, "error", err)
		}
		_ = async.Sleep(ctx, pause)
	}
}

func (w *watch) handshake(ctx context.Context, path string) (Plugin, Handler, error) {
	conn, err := socket.GRPC(path)
	if err != nil {
		return Plugin{}, nil, err
	}
	defer conn.Close()
	client := registration.NewRegistrationClient(conn)

	asking, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	info, err := client.GetInfo(asking, &registration.InfoRequest{})
	if err != nil {
		return Plugin{}, nil, fmt.Errorf("GetInfo: %w", err)
	}
	plugin := Plugin{Name: info.Name, Socket: path, Endpoint: cmp.Or(info.Endpoint, path), Versions: info.SupportedVersions}

	handler := w.handlers[info.Type]
	refusal := fmt.Errorf("this kubelet takes no plugins of type %q", info.Type)
	if handler != nil {
		refusal = handler.Register(ctx, plugin)
	}
	verdict := &registration.RegistrationStatus{PluginRegistered: refusal == nil}
	if refusal != nil {
		verdict.Error = refusal.Error()
	}

	telling, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	_, err = client.NotifyRegistrationStatus(telling, verdict)
	if refusal != nil {
		return Plugin{}, nil, refusal
	}
	if err != nil {
		handler.Deregister(plugin)
		return Plugin{}, nil, fmt.Errorf("NotifyRegistrationStatus: %w", err)
	}
	return plugin, handler, nil
}
