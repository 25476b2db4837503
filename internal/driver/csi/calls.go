package csi

import (
	"context"
	"errors"
	"slices"
	"sync"
	"syscall"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/mountoption"
	"berth.io/berth/internal/model/placement"
)

// inFlight is the volumes that calls are changing.
type inFlight struct{ volumes sync.Map }

func (f *inFlight) guard(ctx context.Context, request any, _ *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
	var volume string
	switch r := request.(type) {
	case *spec.NodeGetVolumeStatsRequest, *spec.NodeGetVolumeHealthRequest, *spec.ValidateVolumeCapabilitiesRequest:
		return handle(ctx, request)
	case *spec.CreateVolumeRequest:
		volume = r.GetName()
	case *spec.CreateSnapshotRequest:
		volume = r.GetName()
	case *spec.DeleteSnapshotRequest:
		volume = r.GetSnapshotId()
	case *spec.CreateVolumeGroupSnapshotRequest:
		volume = r.GetName()
	case *spec.DeleteVolumeGroupSnapshotRequest:
		volume = r.GetGroupSnapshotId()
	case interface{ GetVolumeId() string }:
		volume = r.GetVolumeId()
	default:
		return handle(ctx, request)
	}
	if volume == "" {
		return nil, invalid("the request names no volume")
	}
	if _, busy := f.volumes.LoadOrStore(volume, true); busy {
		return nil, status.Errorf(codes.Aborted, "another call is working on volume %q", volume)
	}
	defer f.volumes.Delete(volume)
	return handle(ctx, request)
}

// classify gives each of the core's errors the code that the specification has for it.
func classify(ctx context.Context, request any, _ *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
	response, err := handle(ctx, request)
	if _, classified := status.FromError(err); classified {
		return response, err
	}
	return nil, status.Error(codeOf(err), err.Error())
}

func codeOf(err error) codes.Code {
	_, misfit := errors.AsType[*placement.Misfit](err)
	_, tooSmall := errors.AsType[*placement.TooSmall](err)
	switch {
	case tooSmall, errors.Is(err, model.ErrOutOfRange):
		return codes.OutOfRange
	case misfit:
		return codes.ResourceExhausted
	case errors.Is(err, model.ErrInvalid):
		return codes.InvalidArgument
	case errors.Is(err, model.ErrConflict):
		return codes.AlreadyExists
	case errors.Is(err, model.ErrNotFound):
		return codes.NotFound
	case errors.Is(err, model.ErrInUse), errors.Is(err, model.ErrDetached), errors.Is(err, syscall.EBUSY),
		errors.Is(err, filesystem.ErrOfflineOnly), errors.Is(err, filesystem.ErrUnmounted):
		return codes.FailedPrecondition
	case errors.Is(err, model.ErrMissing):
		return codes.Unavailable
	case errors.Is(err, context.DeadlineExceeded), errors.Is(err, context.Canceled):
		return status.FromContextError(err).Code()
	}
	return codes.Internal
}

func invalid(format string, args ...any) error {
	return status.Errorf(codes.InvalidArgument, format, args...)
}

// checkCapability refuses what no volume offers.
func checkCapability(c *spec.VolumeCapability) error {
	modes := []spec.VolumeCapability_AccessMode_Mode{
		spec.VolumeCapability_AccessMode_SINGLE_NODE_WRITER,
		spec.VolumeCapability_AccessMode_SINGLE_NODE_READER_ONLY,
		spec.VolumeCapability_AccessMode_SINGLE_NODE_SINGLE_WRITER,
		spec.VolumeCapability_AccessMode_SINGLE_NODE_MULTI_WRITER,
		spec.VolumeCapability_AccessMode_MULTI_NODE_READER_ONLY,
	}
	if c.GetAccessType() == nil {
		return invalid("a volume capability must ask for a mount or a block device")
	}
	if err := mountoption.Check(c.GetMount().GetMountFlags()); err != nil {
		return invalid("%v", err)
	}
	if mode := c.GetAccessMode().GetMode(); !slices.Contains(modes, mode) {
		return invalid("the access mode %s is not supported, because a volume lives on one node: use ReadWriteOnce or ReadWriteOncePod", mode)
	}
	if readOnlyMany(c) && c.GetBlock() != nil {
		return invalid("%v", placement.ErrReadOnlyRaw)
	}
	return nil
}

// readOnlyMany says whether no pod may write to a volume. Its readers are on its one node all the same.
func readOnlyMany(c *spec.VolumeCapability) bool {
	return c.GetAccessMode().GetMode() == spec.VolumeCapability_AccessMode_MULTI_NODE_READER_ONLY
}

// checkFit refuses a capability that this volume does not offer.
func checkFit(v model.Volume, c *spec.VolumeCapability) error {
	switch fsType := c.GetMount().GetFsType(); {
	case v.FSType == "" && c.GetBlock() == nil:
		return status.Errorf(codes.FailedPrecondition, "volume %q is a raw block volume, and is never formatted", v.Name)
	case v.FSType != "" && c.GetBlock() != nil:
		return status.Errorf(codes.FailedPrecondition, "volume %q holds a filesystem, and is not given out raw", v.Name)
	case fsType != "" && fsType != v.FSType:
		return status.Errorf(codes.FailedPrecondition, "volume %q holds %s, not %s", v.Name, v.FSType, fsType)
	}
	return nil
}
