// Package csi is the door for PersistentVolumeClaims: the CSI identity,
// controller and node services. It reaches storage only through the core, and
// never formats or erases anything itself.
package csi

import (
	"context"
	"log/slog"
	"path/filepath"
	"sync"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/version"
	"berth.io/berth/internal/driver/registrar"
	"berth.io/berth/internal/host/kubeletdir"
	"berth.io/berth/internal/storage"
)

// Socket returns where the services of a node with that kubelet directory are served.
func Socket(kubeletDir string) string {
	return filepath.Join(kubeletDir, "plugins", v1alpha1.CSIDriverName, "csi.sock")
}

// NewServer returns a server of the identity service, and of the controller
// services over volumes. It answers Aborted for a volume that another call is changing.
func NewServer(volumes Volumes, options ...grpc.ServerOption) *grpc.Server {
	server := grpc.NewServer(append(options, grpc.ChainUnaryInterceptor(classify, new(inFlight).guard))...)
	spec.RegisterIdentityServer(server, identity{})
	spec.RegisterControllerServer(server, controller{volumes: volumes})
	spec.RegisterGroupControllerServer(server, groupController{volumes: volumes})
	return server
}

// Serve serves all three services for one node, and offers them to the kubelet
// through its plugin registry, until ctx ends. It then waits for calls under way.
func Serve(ctx context.Context, core *storage.Engine, kubeletDir string, log *slog.Logger) error {
	endpoint, err := filepath.Abs(Socket(kubeletDir))
	if err != nil {
		return err
	}
	services := NewServer(local{core})
	spec.RegisterNodeServer(services, node{core: core, soleTargets: new(sync.Map)})
	info := &registration.PluginInfo{Type: registration.CSIPlugin, Name: v1alpha1.CSIDriverName, Endpoint: endpoint, SupportedVersions: []string{"1.0.0"}}
	return registrar.Serve(ctx, kubeletdir.Dir(kubeletDir), info, log, services, services.GracefulStop, func(ctx context.Context) { <-ctx.Done() })
}

type identity struct {
	spec.UnimplementedIdentityServer
}

func (identity) GetPluginInfo(context.Context, *spec.GetPluginInfoRequest) (*spec.GetPluginInfoResponse, error) {
	return &spec.GetPluginInfoResponse{Name: v1alpha1.CSIDriverName, VendorVersion: version.String()}, nil
}

func (identity) GetPluginCapabilities(context.Context, *spec.GetPluginCapabilitiesRequest) (*spec.GetPluginCapabilitiesResponse, error) {
	response := &spec.GetPluginCapabilitiesResponse{}
	for _, kind := range []spec.PluginCapability_Service_Type{
		spec.PluginCapability_Service_CONTROLLER_SERVICE,
		spec.PluginCapability_Service_GROUP_CONTROLLER_SERVICE,
		spec.PluginCapability_Service_VOLUME_ACCESSIBILITY_CONSTRAINTS,
	} {
		response.Capabilities = append(response.Capabilities, &spec.PluginCapability{
			Type: &spec.PluginCapability_Service_{Service: &spec.PluginCapability_Service{Type: kind}},
		})
	}
	response.Capabilities = append(response.Capabilities, &spec.PluginCapability{Type: &spec.PluginCapability_VolumeExpansion_{
		VolumeExpansion: &spec.PluginCapability_VolumeExpansion{Type: spec.PluginCapability_VolumeExpansion_ONLINE},
	}})
	return response, nil
}

func (identity) Probe(context.Context, *spec.ProbeRequest) (*spec.ProbeResponse, error) {
	return &spec.ProbeResponse{}, nil
}
