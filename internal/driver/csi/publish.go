package csi

import (
	"cmp"
	"context"
	"errors"
	"os"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/storage/volumes"
)

// scratchSuffix names the directory beside a target where a read-only mount is prepared.
const scratchSuffix = ".berth"

// podNamespaceKey is in a volume's context when the CSIDriver has podInfoOnMount.
const podNamespaceKey = "csi.storage.k8s.io/pod.namespace"

func (n node) NodePublishVolume(ctx context.Context, r *spec.NodePublishVolumeRequest) (*spec.NodePublishVolumeResponse, error) {
	capability, staging, target := r.GetVolumeCapability(), r.GetStagingTargetPath(), r.GetTargetPath()
	if err := cmp.Or(checkPath("target path", target), checkCapability(capability), checkPath("staging path", staging)); err != nil {
		return nil, err
	}
	readOnly := r.GetReadonly() || readOnlyMany(capability) || capability.GetAccessMode().GetMode() == spec.VolumeCapability_AccessMode_SINGLE_NODE_READER_ONLY
	if readOnly && capability.GetBlock() != nil {
		return nil, invalid("a raw block volume cannot be read-only: a read-only mount does not stop writes to a device")
	}
	if err := n.core.Volumes.NoteTenant(ctx, r.GetVolumeId(), r.GetVolumeContext()[podNamespaceKey]); err != nil {
		return nil, err
	}
	lease, err := n.core.Volumes.Lock(ctx, r.GetVolumeId())
	if err != nil {
		return nil, err
	}
	defer lease.Unlock()
	if err := checkFit(lease.Volume, capability); err != nil {
		return nil, err
	}
	if capability.GetAccessMode().GetMode() == spec.VolumeCapability_AccessMode_SINGLE_NODE_SINGLE_WRITER {
		if err := n.claimSoleTarget(lease, target); err != nil {
			return nil, err
		}
	}
	if lease.FSType == "" {
		err = publishDevice(lease, target)
	} else {
		err = publishDirectory(lease, staging, target, readOnly)
	}
	return &spec.NodePublishVolumeResponse{}, err
}

// claimSoleTarget backs up the kubelet's own check of ReadWriteOncePod. It goes
// by memory, because the mount table can show one target under several paths.
func (n node) claimSoleTarget(lease *volumes.LockedVolume, target string) error {
	if other, known := n.soleTargets.Load(lease.Name); known && other != target {
		if mounted, _ := holds(lease, other.(string)); mounted != nil {
			return status.Errorf(codes.FailedPrecondition, "volume %q is for one pod, and is published at %s", lease.Name, other)
		}
	}
	n.soleTargets.Store(lease.Name, target)
	return nil
}

func publishDevice(lease *volumes.LockedVolume, target string) error {
	if mounted, err := holds(lease, target); mounted != nil || err != nil {
		return err
	}
	if err := lease.CheckOpen(); err != nil {
		return err
	}
	device, err := lease.GuardedDevice()
	if err != nil {
		return err
	}
	placeholder, err := os.OpenFile(target, os.O_CREATE|os.O_RDONLY, 0o600)
	if err != nil {
		return err
	}
	if err := placeholder.Close(); err != nil {
		return err
	}
	return filesystem.Bind(device.Path, target)
}

func publishDirectory(lease *volumes.LockedVolume, staging, target string, readOnly bool) error {
	// Binding a bare staging directory would put the pod's data on the node's own disk.
	staged, err := holds(lease, staging)
	if staged == nil {
		return cmp.Or(err, status.Errorf(codes.FailedPrecondition, "volume %q is not staged at %s", lease.Name, staging))
	}
	switch published, err := holds(lease, target); {
	case err != nil:
		return err
	case published != nil && published.ReadOnly != (readOnly || staged.ReadOnly):
		return status.Errorf(codes.AlreadyExists, "volume %q is published at %s with other access", lease.Name, target)
	case published != nil:
		return nil
	}
	if err := lease.CheckOpen(); err != nil {
		return err
	}
	if err := os.MkdirAll(target, 0o750); err != nil {
		return err
	}
	if protected, err := filesystem.Protected(staging); err != nil {
		return err
	} else if protected {
		return filesystem.BindProtected(staging, target, readOnly)
	}
	if !readOnly {
		return filesystem.Bind(staging, target)
	}
	scratch := target + scratchSuffix
	if err := os.MkdirAll(scratch, 0o700); err != nil {
		return err
	}
	return errors.Join(filesystem.BindReadOnly(staging, target, scratch), unpublish(scratch))
}

// NodeUnpublishVolume needs neither the ledger nor the disk, so a pod can always end.
func (n node) NodeUnpublishVolume(_ context.Context, r *spec.NodeUnpublishVolumeRequest) (*spec.NodeUnpublishVolumeResponse, error) {
	if err := checkPath("target path", r.GetTargetPath()); err != nil {
		return nil, err
	}
	if err := errors.Join(unpublish(r.GetTargetPath()), unpublish(r.GetTargetPath()+scratchSuffix)); err != nil {
		return nil, err
	}
	n.soleTargets.CompareAndDelete(r.GetVolumeId(), r.GetTargetPath())
	return &spec.NodeUnpublishVolumeResponse{}, nil
}

func unpublish(path string) error {
	if err := filesystem.Unmount(path); err != nil {
		return err
	}
	return files.Remove(path)
}
