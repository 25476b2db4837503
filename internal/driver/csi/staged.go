package csi

import (
	"context"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/storage/volumes"
)

// leaseAt leases a volume that is staged or published at path.
func (n node) leaseAt(ctx context.Context, name, path string) (*volumes.LockedVolume, error) {
	if name == "" || path == "" {
		return nil, invalid("the request needs a volume and its path")
	}
	lease, err := n.core.Volumes.Lock(ctx, name)
	if err != nil {
		return nil, err
	}
	mounted, err := holds(lease, path)
	if mounted != nil {
		return lease, nil
	}
	lease.Unlock()
	if err != nil && status.Code(err) != codes.AlreadyExists {
		return nil, err
	}
	return nil, status.Errorf(codes.NotFound, "volume %q is not at %s", name, path)
}

func (n node) NodeGetVolumeStats(ctx context.Context, r *spec.NodeGetVolumeStatsRequest) (*spec.NodeGetVolumeStatsResponse, error) {
	lease, err := n.leaseAt(ctx, r.GetVolumeId(), r.GetVolumePath())
	if err != nil {
		return nil, err
	}
	defer lease.Unlock()
	if lease.FSType == "" {
		return &spec.NodeGetVolumeStatsResponse{Usage: []*spec.VolumeUsage{{Unit: spec.VolumeUsage_BYTES, Total: lease.SizeBytes}}}, nil
	}
	bytes, inodes, err := filesystem.Usage(r.GetVolumePath())
	return &spec.NodeGetVolumeStatsResponse{Usage: []*spec.VolumeUsage{
		{Unit: spec.VolumeUsage_BYTES, Total: bytes.Total, Used: bytes.Used, Available: bytes.Available},
		{Unit: spec.VolumeUsage_INODES, Total: inodes.Total, Used: inodes.Used, Available: inodes.Available},
	}}, err
}

func (n node) NodeGetVolumeHealth(_ context.Context, r *spec.NodeGetVolumeHealthRequest) (*spec.NodeGetVolumeHealthResponse, error) {
	if r.GetVolumeId() == "" {
		return nil, invalid("the request names no volume")
	}
	ailments, err := n.core.View().Health(r.GetVolumeId())
	health := &spec.VolumeHealth{VolumeId: r.GetVolumeId()}
	for _, a := range ailments {
		entry := &spec.VolumeHealth_VolumeHealthEntry{Status: spec.VolumeHealthErrorType_DEGRADED, Reason: a.Reason, Message: a.Message}
		if a.Inaccessible {
			entry.Status = spec.VolumeHealthErrorType_INACCESSIBLE
		}
		health.HealthStatuses = append(health.HealthStatuses, entry)
	}
	return &spec.NodeGetVolumeHealthResponse{VolumeHealth: health}, err
}

// NodeExpandVolume grows what is inside a volume that the controller has grown.
// A kubelet names a raw volume by a path of its own, so that is not checked.
func (n node) NodeExpandVolume(ctx context.Context, r *spec.NodeExpandVolumeRequest) (*spec.NodeExpandVolumeResponse, error) {
	if r.GetVolumePath() == "" {
		return nil, invalid("the request needs the volume's path")
	}
	lease, err := n.core.Volumes.Lock(ctx, r.GetVolumeId())
	if err != nil {
		return nil, err
	}
	defer lease.Unlock()
	if wanted := r.GetCapacityRange().GetRequiredBytes(); wanted > lease.SizeBytes {
		return nil, status.Errorf(codes.OutOfRange, "volume %q has %d bytes, and the controller has not grown it to %d", lease.Name, lease.SizeBytes, wanted)
	}
	// After any other code, upstream's kubelet keeps the pod from starting until the growth has succeeded.
	if err := lease.Fill(ctx); err != nil {
		return nil, status.Error(codes.FailedPrecondition, err.Error())
	}
	return &spec.NodeExpandVolumeResponse{CapacityBytes: lease.SizeBytes}, nil
}
