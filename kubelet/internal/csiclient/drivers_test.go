package csiclient_test

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/kubelet/internal/csiclient"
	"berth.io/berth/kubelet/internal/registry"
)

// plugin registers itself, and answers NodeUnstageVolume and NodeGetInfo with its label.
type plugin struct {
	csi.UnimplementedNodeServer
	registration.UnimplementedRegistrationServer
	label    string
	info     *registration.PluginInfo
	verdicts chan string
	stop     func()
}

func (p *plugin) GetInfo(ctx context.Context, _ *registration.InfoRequest) (*registration.PluginInfo, error) {
	if p.info == nil {
		<-ctx.Done()
	}
	return p.info, ctx.Err()
}

func (p *plugin) NotifyRegistrationStatus(_ context.Context, status *registration.RegistrationStatus) (*registration.RegistrationStatusResponse, error) {
	select {
	case p.verdicts <- status.Error:
	default:
	}
	return &registration.RegistrationStatusResponse{}, nil
}

func (p *plugin) NodeGetCapabilities(context.Context, *csi.NodeGetCapabilitiesRequest) (*csi.NodeGetCapabilitiesResponse, error) {
	return &csi.NodeGetCapabilitiesResponse{}, nil
}

func (p *plugin) NodeUnstageVolume(context.Context, *csi.NodeUnstageVolumeRequest) (*csi.NodeUnstageVolumeResponse, error) {
	return nil, fmt.Errorf("I am %s", p.label)
}

func (p *plugin) NodeGetInfo(context.Context, *csi.NodeGetInfoRequest) (*csi.NodeGetInfoResponse, error) {
	return &csi.NodeGetInfoResponse{NodeId: p.label}, nil
}

func info(kind, name, version string) *registration.PluginInfo {
	return &registration.PluginInfo{Type: kind, Name: name, SupportedVersions: []string{version}}
}

func serve(t *testing.T, path, label string, info *registration.PluginInfo) *plugin {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		t.Fatal(err)
	}
	listener, err := socket.Listen(path)
	if err != nil {
		t.Fatal(err)
	}
	server := grpc.NewServer()
	p := &plugin{label: label, info: info, verdicts: make(chan string, 1), stop: server.Stop}
	csi.RegisterNodeServer(server, p)
	registration.RegisterRegistrationServer(server, p)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(p.stop)
	return p
}

func watch(t *testing.T, dir string) *csiclient.Drivers {
	drivers, ended := csiclient.NewDrivers(func() {}), make(chan error)
	go func() {
		ended <- registry.Watch(t.Context(), dir, map[string]registry.Handler{registration.CSIPlugin: drivers}, slog.New(slog.DiscardHandler))
	}()
	t.Cleanup(func() {
		if err := <-ended; err != nil {
			t.Error(err)
		}
	})
	return drivers
}

func TestCallsFollowADriverThroughRestartUpgradeAndRemoval(t *testing.T) {
	dir, good := t.TempDir(), info(registration.CSIPlugin, "csi.test", "1.0.0")
	serve(t, dir+"/a-hung.sock", "hung", nil)
	first := serve(t, dir+"/csi.sock", "first", good)
	drivers := watch(t, dir)
	answers := func(want string) {
		t.Helper()
		testbed.Eventually(t, func() error {
			driver, err := drivers.Get("csi.test")
			if err == nil {
				err = driver.Unstage(t.Context(), "volume", "path")
			}
			if !strings.Contains(fmt.Sprint(err), want) {
				return fmt.Errorf("want %q, got: %w", want, err)
			}
			return nil
		})
	}
	answers("I am first")
	first.stop()
	restarted := serve(t, dir+"/csi.sock", "restarted", good)
	if verdict := <-restarted.verdicts; verdict != "" {
		t.Fatal(verdict)
	}
	answers("I am restarted")
	upgraded := serve(t, dir+"/new/"+strings.Repeat("long", 30)+"/csi.sock", "upgraded", good)
	answers("I am upgraded")
	upgraded.stop()
	answers("I am restarted")
	restarted.stop()
	answers("waiting for CSI driver csi.test")
}

func TestRefusedPluginIsToldWhy(t *testing.T) {
	dir := t.TempDir()
	drivers := watch(t, dir)
	for want, info := range map[string]*registration.PluginInfo{
		"needed": info(registration.CSIPlugin, "csi.test", "0.3.0"),
		"name":   info(registration.CSIPlugin, "../csi.test", "1.0.0"),
		"type":   info("Other", "csi.test", "1.0.0"),
	} {
		if verdict := <-serve(t, dir+"/"+want, "", info).verdicts; !strings.Contains(verdict, want) {
			t.Errorf("told %q, want %q", verdict, want)
		}
		if _, err := drivers.Get(info.Name); err == nil {
			t.Errorf("%v was accepted", info)
		}
	}
}

func TestAReplyMayHold16MiBAndNoMore(t *testing.T) {
	const framing = 5 // The field's tag and length.
	for size, fits := range map[int]bool{16 << 20: true, 16<<20 + 1: false} {
		dir := t.TempDir()
		p := serve(t, dir+"/csi.sock", strings.Repeat("x", size-framing), info(registration.CSIPlugin, "csi.test", "1.0.0"))
		drivers := watch(t, dir)
		if verdict := <-p.verdicts; verdict != "" {
			t.Fatal(verdict)
		}
		if infos, err := drivers.Infos(t.Context()); (err == nil) != fits || (len(infos) == 1) != fits {
			t.Errorf("a reply of %d bytes: got %d answers, %v", size, len(infos), err)
		}
	}
}
