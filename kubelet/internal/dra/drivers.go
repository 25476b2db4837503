package dra

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	healthapi "k8s.io/kubelet/pkg/apis/dra-health/v1"
	healthalpha "k8s.io/kubelet/pkg/apis/dra-health/v1alpha1"
	draapi "k8s.io/kubelet/pkg/apis/dra/v1"
	drabeta "k8s.io/kubelet/pkg/apis/dra/v1beta1"

	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/base/socket"
	"berth.io/berth/kubelet/internal/registry"
)

// rewatchPause follows the end of a driver's stream of health.
const rewatchPause = 5 * time.Second

type driver struct {
	plugin registry.Plugin
	conn   *grpc.ClientConn
	client draapi.DRAPluginClient
	// stop ends the watch of its health, and waits for it.
	stop func()
	// health is by pool and device. The Manager's lock guards it.
	health map[[2]string]condition
}

type condition struct {
	status  healthapi.HealthStatus
	message string
}

// Register connects to a driver, and follows its devices' health if it reports that.
func (m *Manager) Register(ctx context.Context, plugin registry.Plugin) error {
	current := slices.Contains(plugin.Versions, draapi.DRAPluginService)
	if !current && !slices.Contains(plugin.Versions, drabeta.DRAPluginService) {
		return fmt.Errorf("DRA driver %s offers %q, and %s or %s is needed", plugin.Name, plugin.Versions, draapi.DRAPluginService, drabeta.DRAPluginService)
	}
	conn, err := socket.GRPC(strings.TrimPrefix(plugin.Endpoint, "unix://"))
	if err != nil {
		return err
	}
	d := &driver{plugin: plugin, conn: conn, client: draapi.NewDRAPluginClient(conn)}
	if !current {
		d.client = drabeta.V1Beta1ClientWrapper{DRAPluginClient: drabeta.NewDRAPluginClient(conn)}
	}
	m.mu.Lock()
	m.drivers = append(m.drivers, d)
	d.stop = async.Start(ctx, func(ctx context.Context) {
		for status.Code(m.watch(ctx, d)) != codes.Unimplemented && ctx.Err() == nil {
			m.setHealth(d, nil)
			_ = async.Sleep(ctx, rewatchPause)
		}
	})
	m.mu.Unlock()
	m.config.OnChange()
	return nil
}

// Deregister forgets the plugin. Another socket of the same driver stays in use.
func (m *Manager) Deregister(plugin registry.Plugin) {
	m.mu.Lock()
	i := slices.IndexFunc(m.drivers, func(d *driver) bool { return d.plugin.Socket == plugin.Socket })
	gone := m.drivers[i]
	m.drivers = slices.Delete(m.drivers, i, i+1)
	m.mu.Unlock()
	gone.stop()
	_ = gone.conn.Close() // It fails only when already closed.
}

// named returns the driver of that name that registered last, or nil. It needs m.mu.
func (m *Manager) named(name string) *driver {
	for _, d := range slices.Backward(m.drivers) {
		if d.plugin.Name == name {
			return d
		}
	}
	return nil
}

func (m *Manager) client(name string) (draapi.DRAPluginClient, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if d := m.named(name); d != nil {
		return d.client, nil
	}
	return nil, fmt.Errorf("no DRA driver has registered as %s", name)
}

// watch keeps a driver's health current, and returns why it no longer can.
func (m *Manager) watch(ctx context.Context, d *driver) error {
	client := healthapi.NewDRAResourceHealthClient(d.conn)
	if !slices.Contains(d.plugin.Versions, healthapi.DRAResourceHealthService) {
		client = healthapi.V1Alpha1ClientWrapper{Client: healthalpha.NewDRAResourceHealthClient(d.conn)}
	}
	stream, err := client.NodeWatchResources(ctx, &healthapi.NodeWatchResourcesRequest{})
	for err == nil {
		var report *healthapi.NodeWatchResourcesResponse
		if report, err = stream.Recv(); err == nil {
			health := map[[2]string]condition{}
			for _, h := range report.GetDevices() {
				health[[2]string{h.GetDevice().GetPoolName(), h.GetDevice().GetDeviceName()}] = condition{h.GetHealth(), h.GetMessage()}
			}
			m.setHealth(d, health)
		}
	}
	return err
}

func (m *Manager) setHealth(d *driver, health map[[2]string]condition) {
	m.mu.Lock()
	same := maps.Equal(d.health, health)
	d.health = health
	m.mu.Unlock()
	if !same {
		m.config.OnChange()
	}
}
