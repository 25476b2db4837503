package fuse

import (
	"context"
	"path/filepath"
	"strings"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/base/keylock"
	"berth.io/berth/internal/base/version"
	"berth.io/berth/internal/driver/fuse/share"
	"berth.io/berth/internal/driver/registrar"
	"berth.io/berth/internal/host/kubeletdir"
	"berth.io/berth/internal/host/teardown"
)

// serveVolumes serves the CSI driver whose inline volumes share mounts.
func (s *Service) serveVolumes(ctx context.Context) error {
	services, driver := grpc.NewServer(), &volumeDriver{config: s.config}
	spec.RegisterIdentityServer(services, driver)
	spec.RegisterNodeServer(services, driver)
	info := &registration.PluginInfo{
		Type: registration.CSIPlugin, Name: v1alpha1.FuseDriverName, Endpoint: filepath.Join(s.dir, "csi.sock"), SupportedVersions: []string{"1.0.0"},
	}
	return registrar.Serve(ctx, kubeletdir.Dir(s.config.KubeletDir), info, s.config.Log, services, services.GracefulStop, func(ctx context.Context) { <-ctx.Done() })
}

type volumeDriver struct {
	spec.UnimplementedIdentityServer
	spec.UnimplementedNodeServer
	config  Config
	targets keylock.Locks[string]
}

func (*volumeDriver) GetPluginInfo(context.Context, *spec.GetPluginInfoRequest) (*spec.GetPluginInfoResponse, error) {
	return &spec.GetPluginInfoResponse{Name: v1alpha1.FuseDriverName, VendorVersion: version.String()}, nil
}

func (*volumeDriver) GetPluginCapabilities(context.Context, *spec.GetPluginCapabilitiesRequest) (*spec.GetPluginCapabilitiesResponse, error) {
	return &spec.GetPluginCapabilitiesResponse{}, nil
}

func (*volumeDriver) Probe(context.Context, *spec.ProbeRequest) (*spec.ProbeResponse, error) {
	return &spec.ProbeResponse{}, nil
}

func (d *volumeDriver) NodeGetInfo(context.Context, *spec.NodeGetInfoRequest) (*spec.NodeGetInfoResponse, error) {
	return &spec.NodeGetInfoResponse{NodeId: d.config.NodeID}, nil
}

func (*volumeDriver) NodeGetCapabilities(context.Context, *spec.NodeGetCapabilitiesRequest) (*spec.NodeGetCapabilitiesResponse, error) {
	return &spec.NodeGetCapabilitiesResponse{}, nil
}

func (d *volumeDriver) NodePublishVolume(ctx context.Context, request *spec.NodePublishVolumeRequest) (*spec.NodePublishVolumeResponse, error) {
	if !d.config.Enabled {
		return nil, status.Error(codes.FailedPrecondition, errTurnedOff.Error())
	}
	if err := checkPublish(request); err != nil {
		return nil, err
	}
	return &spec.NodePublishVolumeResponse{}, d.at(ctx, request.GetTargetPath(), share.Make)
}

func checkPublish(request *spec.NodePublishVolumeRequest) error {
	refuse := func(why string) error {
		return status.Errorf(codes.InvalidArgument, "a volume of %s %s", v1alpha1.FuseDriverName, why)
	}
	switch mount := request.GetVolumeCapability().GetMount(); {
	case mount == nil:
		return refuse("is a directory, and not a block device")
	case mount.GetFsType() != "":
		return refuse("has no fsType; remove it")
	case request.GetReadonly():
		return refuse("cannot be readOnly, since no container could mount in it; give the FUSE program the option ro")
	case len(request.GetSecrets()) > 0:
		return refuse("takes no nodePublishSecretRef; give the Secret to the container that mounts")
	}
	for name := range request.GetVolumeContext() {
		if !strings.HasPrefix(name, "csi.storage.k8s.io/") {
			return refuse("has no volumeAttributes; remove " + name)
		}
	}
	return nil
}

func (d *volumeDriver) NodeUnpublishVolume(ctx context.Context, request *spec.NodeUnpublishVolumeRequest) (*spec.NodeUnpublishVolumeResponse, error) {
	return &spec.NodeUnpublishVolumeResponse{}, d.at(ctx, request.GetTargetPath(), func(path string) error {
		if err := teardown.Detach(path); err != nil {
			return err
		}
		return files.Remove(path)
	})
}

// at makes the calls about one target take turns.
func (d *volumeDriver) at(ctx context.Context, target string, do func(path string) error) error {
	if !filepath.IsAbs(target) {
		return status.Errorf(codes.InvalidArgument, "the target path %q is not absolute", target)
	}
	release, err := d.targets.Lock(ctx, target)
	if err != nil {
		return status.FromContextError(err).Err()
	}
	defer release()
	if err := do(filepath.Clean(target)); err != nil {
		return status.Error(codes.Internal, err.Error())
	}
	return nil
}
