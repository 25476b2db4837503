package csi

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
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
	if made, err := c.volumes.Get(ctx, d.Name); err == nil && made.State == model.VolumeReady {
		return d, nil
	}
	origin, err := c.volumes.Get(ctx, d.Source)
	if err == nil && origin.IsSnapshot() != (source.GetSnapshot() != nil) {
		err = fmt.Errorf("%q of that kind: %w", d.Source, model.ErrNotFound)
	}
	if err != nil {
		return d, err
	}
	if d.Bytes == 0 {
		d.Bytes = origin.SizeBytes
	}
	if d, err = d.From(origin.Origin()); err != nil {
		return d, fmt.Errorf("%w volume %q: %w", model.ErrInvalid, d.Name, err)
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
	v, err := c.volumes.Snapshot(ctx, model.SnapshotRequest{
		Name: r.GetName(), Source: r.GetSourceVolumeId(),
		ObjectNamespace: r.GetParameters()[snapshotNamespaceParameter], ObjectName: r.GetParameters()[snapshotNameParameter],
	})
	// The snapshotter takes ResourceExhausted to mean that it is still under way, and then lets nobody delete it.
	if err != nil && (status.Code(err) == codes.ResourceExhausted || codeOf(err) == codes.ResourceExhausted) {
		err = status.Error(codes.FailedPrecondition, status.Convert(err).Message())
	}
	return &spec.CreateSnapshotResponse{Snapshot: snapshotOf(v)}, err
}

func (c controller) DeleteSnapshot(ctx context.Context, r *spec.DeleteSnapshotRequest) (*spec.DeleteSnapshotResponse, error) {
	return &spec.DeleteSnapshotResponse{}, c.volumes.Delete(ctx, r.GetSnapshotId(), true)
}
