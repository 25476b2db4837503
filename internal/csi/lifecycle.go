package csi

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/protobuf/types/known/timestamppb"

	"berth.io/berth/internal/placement"
	"berth.io/berth/internal/storage"
)

// The parameters that Kubernetes' snapshotter adds.
const (
	snapshotNameParameter      = "csi.storage.k8s.io/volumesnapshot/name"
	snapshotNamespaceParameter = "csi.storage.k8s.io/volumesnapshot/namespace"
)

// withSource makes the demand a copy of the source, if there is one.
func (c controller) withSource(ctx context.Context, d placement.Demand, source *spec.VolumeContentSource) (placement.Demand, error) {
	if source == nil {
		return d, nil
	}
	if d.Source = cmp.Or(source.GetSnapshot().GetSnapshotId(), source.GetVolume().GetVolumeId()); d.Source == "" {
		return d, invalid("the data source names no volume or snapshot")
	}
	// The source of a copy that is made may have grown or gone since.
	if made, err := c.volumes.Get(ctx, d.Name); err == nil && made.State == storage.VolumeReady {
		return d, nil
	}
	origin, err := c.volumes.Get(ctx, d.Source)
	if err == nil && origin.IsSnapshot() != (source.GetSnapshot() != nil) {
		err = fmt.Errorf("%q of that kind: %w", d.Source, storage.ErrNotFound)
	}
	if err != nil {
		return d, err
	}
	if d.Bytes == 0 {
		d.Bytes = origin.SizeBytes
	}
	if d, err = d.From(origin.Origin()); err != nil {
		return d, fmt.Errorf("%w volume %q: %w", storage.ErrInvalid, d.Name, err)
	}
	return d, nil
}

func (c controller) ControllerExpandVolume(ctx context.Context, r *spec.ControllerExpandVolumeRequest) (*spec.ControllerExpandVolumeResponse, error) {
	if r.GetCapacityRange() == nil {
		return nil, invalid("the request has no capacity range")
	}
	v, err := c.volumes.Expand(ctx, r.GetVolumeId(), r.GetCapacityRange().GetRequiredBytes(), r.GetCapacityRange().GetLimitBytes())
	return &spec.ControllerExpandVolumeResponse{CapacityBytes: v.SizeBytes, NodeExpansionRequired: v.Reason != ""}, err
}

func (c controller) CreateSnapshot(ctx context.Context, r *spec.CreateSnapshotRequest) (*spec.CreateSnapshotResponse, error) {
	if r.GetSourceVolumeId() == "" {
		return nil, invalid("the request names no source volume")
	}
	for key := range r.GetParameters() {
		if !strings.HasPrefix(key, "csi.storage.k8s.io/") {
			return nil, invalid("unknown parameter %q: a VolumeSnapshotClass of berth's has none", key)
		}
	}
	v, err := c.volumes.Snapshot(ctx, storage.SnapshotRequest{
		Name: r.GetName(), Source: r.GetSourceVolumeId(),
		ObjectNamespace: r.GetParameters()[snapshotNamespaceParameter], ObjectName: r.GetParameters()[snapshotNameParameter],
	})
	return &spec.CreateSnapshotResponse{Snapshot: &spec.Snapshot{
		SnapshotId: v.Name, SourceVolumeId: v.CopyOf, SizeBytes: v.SizeBytes, CreationTime: timestamppb.New(v.SnapshotTime), ReadyToUse: true,
	}}, err
}

func (c controller) DeleteSnapshot(ctx context.Context, r *spec.DeleteSnapshotRequest) (*spec.DeleteSnapshotResponse, error) {
	return &spec.DeleteSnapshotResponse{}, c.erase(ctx, r.GetSnapshotId(), true)
}

// erase never takes a volume for a snapshot, or a snapshot for a volume.
func (c controller) erase(ctx context.Context, name string, snapshot bool) error {
	switch v, err := c.volumes.Get(ctx, name); {
	case err != nil && !errors.Is(err, storage.ErrNotFound):
		return err
	case err == nil && v.IsSnapshot() != snapshot:
		return nil
	}
	return c.volumes.Delete(ctx, name)
}
