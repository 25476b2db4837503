package registry_test

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"testing"

	"google.golang.org/grpc"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"berth.io/berth/internal/testbed"
	"berth.io/berth/kubelet/internal/registry"
)

// handler reports each call, and refuses the plugin named bad.
type handler chan string

func (h handler) Register(_ context.Context, p registry.Plugin) error {
	if p.Name == "bad" {
		return errors.New("its version is too old")
	}
	h <- "+" + p.Name + " at " + filepath.Base(p.Endpoint)
	return nil
}

func (h handler) Deregister(p registry.Plugin) { h <- "-" + p.Name }

func (h handler) want(t *testing.T, calls ...string) {
	t.Helper()
	for _, want := range calls {
		testbed.WantEqual(t, "the next call", <-h, want)
	}
}

func watch(t *testing.T, dir string) (calls handler, stop func()) {
	calls = make(handler, 10)
	return calls, testbed.Background(t, func(ctx context.Context) {
		testbed.WantError(t, registry.Watch(ctx, dir, map[string]registry.Handler{"CSIPlugin": calls}, slog.New(slog.DiscardHandler)), "")
	})
}

type plugin struct {
	registration.UnimplementedRegistrationServer
	kind, name string
	verdicts   chan *registration.RegistrationStatus
}

func (p plugin) GetInfo(context.Context, *registration.InfoRequest) (*registration.PluginInfo, error) {
	return &registration.PluginInfo{Type: p.kind, Name: p.name}, nil
}

func (p plugin) NotifyRegistrationStatus(_ context.Context, s *registration.RegistrationStatus) (*registration.RegistrationStatusResponse, error) {
	select {
	case p.verdicts <- s:
	default:
	}
	return &registration.RegistrationStatusResponse{}, nil
}

func serve(t *testing.T, path, kind, name string) <-chan *registration.RegistrationStatus {
	server, p := grpc.NewServer(), plugin{kind: kind, name: name, verdicts: make(chan *registration.RegistrationStatus, 1)}
	registration.RegisterRegistrationServer(server, p)
	testbed.ServeGRPC(t, server, path)
	return p.verdicts
}

func TestAPluginIsRegisteredForAsLongAsItsSocketLasts(t *testing.T) {
	dir := t.TempDir()
	path := filepath.Join(dir, "a.sock")
	verdicts := serve(t, path, "CSIPlugin", "early")
	calls, stop := watch(t, dir)
	calls.want(t, "+early at a.sock")
	testbed.WantEqual(t, "the plugin is told", (<-verdicts).PluginRegistered, true)

	serve(t, path, "CSIPlugin", "upgraded")
	calls.want(t, "-early", "+upgraded at a.sock")
	testbed.Check(t, os.Remove(path))
	calls.want(t, "-upgraded")

	serve(t, filepath.Join(dir, ".hidden", "b.sock"), "CSIPlugin", "hidden")
	serve(t, filepath.Join(dir, "new", "deep", "c.sock"), "CSIPlugin", "nested")
	calls.want(t, "+nested at c.sock")
	stop()
	calls.want(t, "-nested")
	testbed.WantEqual(t, "further calls", len(calls), 0)
}

func TestARefusedPluginIsToldWhyAndIsNeverDeregistered(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "not yet")
	calls, stop := watch(t, dir)
	for kind, want := range map[string]string{"CSIPlugin": "its version is too old", "Other": `this kubelet takes no plugins of type "Other"`} {
		if verdict := <-serve(t, filepath.Join(dir, kind+".sock"), kind, "bad"); verdict.PluginRegistered || verdict.Error != want {
			t.Errorf("the plugin is told %v", verdict)
		}
	}
	stop()
	testbed.WantEqual(t, "calls", len(calls), 0)
}
