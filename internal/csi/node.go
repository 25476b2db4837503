package csi

import (
	"cmp"
	"context"
	"errors"
	"os"
	"path/filepath"
	"sync"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"berth.io/berth/internal/filesystem"
	"berth.io/berth/internal/storage"
)

type node struct {
	spec.UnimplementedNodeServer
	core *storage.Core
	// soleTargets has the target of each volume that is published for a single writer.
	soleTargets *sync.Map
}

func (n node) NodeGetInfo(context.Context, *spec.NodeGetInfoRequest) (*spec.NodeGetInfoResponse, error) {
	return &spec.NodeGetInfoResponse{NodeId: n.core.NodeID(), AccessibleTopology: topology(n.core.NodeID())}, nil
}

func (node) NodeGetCapabilities(context.Context, *spec.NodeGetCapabilitiesRequest) (*spec.NodeGetCapabilitiesResponse, error) {
	response := &spec.NodeGetCapabilitiesResponse{}
	for _, kind := range []spec.NodeServiceCapability_RPC_Type{
		spec.NodeServiceCapability_RPC_STAGE_UNSTAGE_VOLUME,
		spec.NodeServiceCapability_RPC_GET_VOLUME_STATS,
		spec.NodeServiceCapability_RPC_SINGLE_NODE_MULTI_WRITER,
	} {
		response.Capabilities = append(response.Capabilities, &spec.NodeServiceCapability{
			Type: &spec.NodeServiceCapability_Rpc{Rpc: &spec.NodeServiceCapability_RPC{Type: kind}},
		})
	}
	return response, nil
}

func checkPath(what, path string) error {
	if !filepath.IsAbs(path) {
		return invalid("the %s must be absolute, and is %q", what, path)
	}
	return nil
}

// holds returns what is mounted at path, or nil. It fails if that is not the volume.
func holds(lease *storage.Lease, path string) (*filesystem.Mounted, error) {
	mounted, err := filesystem.At(path)
	if mounted == nil {
		return nil, err
	}
	switch device, err := lease.Device(); {
	case err != nil && !errors.Is(err, storage.ErrDetached):
		return nil, err
	case err != nil || device.Number != mounted.Device:
		return nil, status.Errorf(codes.AlreadyExists, "something other than volume %q is mounted at %s", lease.Name, path)
	}
	return mounted, nil
}

// NodeStageVolume attaches the volume, and mounts it unless it is raw. It never formats.
func (n node) NodeStageVolume(ctx context.Context, r *spec.NodeStageVolumeRequest) (*spec.NodeStageVolumeResponse, error) {
	if err := cmp.Or(checkPath("staging path", r.GetStagingTargetPath()), checkCapability(r.GetVolumeCapability())); err != nil {
		return nil, err
	}
	lease, err := n.core.Lease(ctx, r.GetVolumeId())
	if err != nil {
		return nil, err
	}
	defer lease.End()
	if err := checkFit(lease.Volume, r.GetVolumeCapability()); err != nil {
		return nil, err
	}
	return &spec.NodeStageVolumeResponse{}, stage(ctx, lease, r.GetStagingTargetPath(), r.GetVolumeCapability().GetMount().GetMountFlags())
}

func stage(ctx context.Context, lease *storage.Lease, path string, options []string) error {
	if mounted, err := holds(lease, path); mounted != nil || err != nil {
		return err
	}
	device, err := lease.Attach(ctx)
	if err != nil {
		return err
	}
	defer device.Close()
	if lease.FSType == "" {
		return nil
	}
	if err := os.MkdirAll(path, 0o750); err != nil {
		return err
	}
	return filesystem.Mount(device.Name(), path, lease.FSType, options)
}

// NodeUnstageVolume unmounts even a volume that the ledger has lost, or whose
// disk is gone, since its pod could otherwise never end.
func (n node) NodeUnstageVolume(ctx context.Context, r *spec.NodeUnstageVolumeRequest) (*spec.NodeUnstageVolumeResponse, error) {
	if err := checkPath("staging path", r.GetStagingTargetPath()); err != nil {
		return nil, err
	}
	if err := filesystem.Unmount(r.GetStagingTargetPath()); err != nil {
		return nil, err
	}
	lease, err := n.core.Lease(ctx, r.GetVolumeId())
	if errors.Is(err, storage.ErrNotFound) {
		return &spec.NodeUnstageVolumeResponse{}, nil
	}
	if err != nil {
		return nil, err
	}
	defer lease.End()
	// A published node outlasts its device, and would lead to the next volume to get that number.
	if lease.FSType == "" {
		if err := checkUnpublished(lease); err != nil {
			return nil, err
		}
	}
	return &spec.NodeUnstageVolumeResponse{}, lease.Detach()
}

func checkUnpublished(lease *storage.Lease) error {
	device, err := lease.Device()
	if errors.Is(err, storage.ErrDetached) || errors.Is(err, storage.ErrMissing) {
		return nil
	}
	if err != nil {
		return err
	}
	mounts, err := filesystem.ReadTable()
	if err != nil {
		return err
	}
	if paths := mounts.Of(device); len(paths) > 0 {
		return status.Errorf(codes.FailedPrecondition, "volume %q is still published at %s", lease.Name, paths[0])
	}
	return nil
}

func (n node) NodeGetVolumeStats(ctx context.Context, r *spec.NodeGetVolumeStatsRequest) (*spec.NodeGetVolumeStatsResponse, error) {
	if r.GetVolumeId() == "" || r.GetVolumePath() == "" {
		return nil, invalid("the request needs a volume and its path")
	}
	lease, err := n.core.Lease(ctx, r.GetVolumeId())
	if err != nil {
		return nil, err
	}
	defer lease.End()
	switch mounted, err := holds(lease, r.GetVolumePath()); {
	case err != nil && status.Code(err) != codes.AlreadyExists:
		return nil, err
	case mounted == nil:
		return nil, status.Errorf(codes.NotFound, "volume %q is not at %s", lease.Name, r.GetVolumePath())
	case mounted.Block:
		return &spec.NodeGetVolumeStatsResponse{Usage: []*spec.VolumeUsage{{Unit: spec.VolumeUsage_BYTES, Total: lease.SizeBytes}}}, nil
	}
	bytes, inodes, err := filesystem.Usage(r.GetVolumePath())
	return &spec.NodeGetVolumeStatsResponse{Usage: []*spec.VolumeUsage{
		{Unit: spec.VolumeUsage_BYTES, Total: bytes.Total, Used: bytes.Used, Available: bytes.Available},
		{Unit: spec.VolumeUsage_INODES, Total: inodes.Total, Used: inodes.Used, Available: inodes.Available},
	}}, err
}
