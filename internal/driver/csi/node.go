package csi

import (
	"cmp"
	"context"
	"errors"
	"path/filepath"
	"sync"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/host/luks"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage"
	"berth.io/berth/internal/storage/volumes"
)

type node struct {
	spec.UnimplementedNodeServer
	core *storage.Engine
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
		spec.NodeServiceCapability_RPC_GET_VOLUME_HEALTH,
		spec.NodeServiceCapability_RPC_EXPAND_VOLUME,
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
func holds(lease *volumes.LockedVolume, path string) (*filesystem.Mounted, error) {
	mounted, err := filesystem.At(path)
	if mounted == nil {
		return nil, err
	}
	switch device, err := lease.Device(); {
	case err != nil && !errors.Is(err, model.ErrDetached):
		return nil, err
	case err != nil || device.Number != mounted.Device:
		return nil, status.Errorf(codes.AlreadyExists, "something other than volume %q is mounted at %s", lease.Name, path)
	}
	return mounted, nil
}

// NodeStageVolume attaches the volume, and mounts it unless it is raw.
func (n node) NodeStageVolume(ctx context.Context, r *spec.NodeStageVolumeRequest) (*spec.NodeStageVolumeResponse, error) {
	if err := cmp.Or(checkPath("staging path", r.GetStagingTargetPath()), checkCapability(r.GetVolumeCapability())); err != nil {
		return nil, err
	}
	if err := n.core.Volumes.Transfers.AwaitArrival(ctx, r.GetVolumeId()); err != nil {
		return nil, err
	}
	lease, err := n.core.Volumes.Lock(ctx, r.GetVolumeId())
	if err != nil {
		return nil, err
	}
	defer lease.Unlock()
	if err := checkFit(lease.Volume, r.GetVolumeCapability()); err != nil {
		return nil, err
	}
	switch mounted, err := holds(lease, r.GetStagingTargetPath()); {
	case err != nil:
		return nil, err
	case mounted != nil:
		lease.FinishStaging(ctx)
	default:
		if err := lease.Stage(ctx, volumes.Staging{
			Path: r.GetStagingTargetPath(), Options: r.GetVolumeCapability().GetMount().GetMountFlags(), Key: luks.Key(r.GetSecrets()[volumes.KeyField]),
		}); err != nil {
			return nil, err
		}
	}
	// It was writable until now, for a copy to replay its journal and grow.
	if readOnlyMany(r.GetVolumeCapability()) {
		return &spec.NodeStageVolumeResponse{}, filesystem.MakeReadOnly(r.GetStagingTargetPath())
	}
	return &spec.NodeStageVolumeResponse{}, nil
}

// NodeUnstageVolume unmounts even a volume that the ledger has lost, or whose
// disk is gone, since its pod could otherwise never end.
func (n node) NodeUnstageVolume(ctx context.Context, r *spec.NodeUnstageVolumeRequest) (*spec.NodeUnstageVolumeResponse, error) {
	if err := checkPath("staging path", r.GetStagingTargetPath()); err != nil {
		return nil, err
	}
	lease, err := n.core.Volumes.Lock(ctx, r.GetVolumeId())
	if errors.Is(err, model.ErrNotFound) {
		return &spec.NodeUnstageVolumeResponse{}, filesystem.Release(r.GetStagingTargetPath())
	}
	if err != nil {
		return nil, err
	}
	defer lease.Unlock()
	// A published node outlasts its device, and would lead to the next volume to get that number.
	if lease.FSType == "" {
		if err := checkUnpublished(lease); err != nil {
			return nil, err
		}
	}
	lease.Unlimit()
	if err := filesystem.Release(r.GetStagingTargetPath()); err != nil {
		return nil, err
	}
	return &spec.NodeUnstageVolumeResponse{}, lease.Detach(ctx)
}

func checkUnpublished(lease *volumes.LockedVolume) error {
	device, err := lease.Device()
	if errors.Is(err, model.ErrDetached) || errors.Is(err, model.ErrMissing) {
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
