package csi

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	"berth.io/berth/api/v1alpha1"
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
	if err := checkSnapshotParameters(r.GetParameters()); err != nil {
		return nil, err
	}
	v, err := c.volumes.Snapshot(ctx, model.SnapshotRequest{
		Name: r.GetName(), Source: r.GetSourceVolumeId(), Pool: r.GetParameters()[v1alpha1.PoolParameter],
		ObjectNamespace: r.GetParameters()[snapshotNamespaceParameter], ObjectName: r.GetParameters()[snapshotNameParameter],
	})
	return &spec.CreateSnapshotResponse{Snapshot: snapshotOf(v)}, asFinal(err)
}

func checkSnapshotParameters(parameters map[string]string) error {
	for key := range parameters {
		if key != v1alpha1.PoolParameter && !strings.HasPrefix(key, "csi.storage.k8s.io/") {
			return invalid("unknown parameter %q: a snapshot class of berth's has only %q", key, v1alpha1.PoolParameter)
		}
	}
	return nil
}

// asFinal replaces ResourceExhausted, which the snapshotter takes to mean that a snapshot is still under way. It then lets nobody delete that.
func asFinal(err error) error {
	if err != nil && (status.Code(err) == codes.ResourceExhausted || codeOf(err) == codes.ResourceExhausted) {
		return status.Error(codes.FailedPrecondition, status.Convert(err).Message())
	}
	return err
}

func (c controller) DeleteSnapshot(ctx context.Context, r *spec.DeleteSnapshotRequest) (*spec.DeleteSnapshotResponse, error) {
	return &spec.DeleteSnapshotResponse{}, c.volumes.Delete(ctx, r.GetSnapshotId(), true)
}

// tokenPrefix comes before the name at which the next page starts.
const tokenPrefix = "from:"

func snapshotOf(v model.Volume) *spec.Snapshot {
	return &spec.Snapshot{
		SnapshotId: v.Name, SourceVolumeId: v.CopyOf, SizeBytes: v.SizeBytes, CreationTime: timestamppb.New(v.SnapshotTime), ReadyToUse: v.State == model.VolumeReady,
	}
}

// ListSnapshots is how the snapshotter learns about a snapshot that it did not ask
// for. Without it, it would call any handle ready, and taken just now.
func (c controller) ListSnapshots(ctx context.Context, r *spec.ListSnapshotsRequest) (*spec.ListSnapshotsResponse, error) {
	from, valid := strings.CutPrefix(r.GetStartingToken(), tokenPrefix)
	if !valid && from != "" {
		return nil, status.Errorf(codes.Aborted, "%q is not a token of this driver's", from)
	}
	if r.GetMaxEntries() < 0 {
		return nil, invalid("the greatest number of entries is negative")
	}
	snapshots, err := c.volumes.Snapshots(ctx)
	if err != nil {
		return nil, err
	}
	snapshots = slices.DeleteFunc(snapshots, func(v model.Volume) bool {
		return v.Name < from || r.GetSnapshotId() != "" && v.Name != r.GetSnapshotId() || r.GetSourceVolumeId() != "" && v.CopyOf != r.GetSourceVolumeId()
	})
	slices.SortFunc(snapshots, func(a, b model.Volume) int { return strings.Compare(a.Name, b.Name) })
	response := &spec.ListSnapshotsResponse{}
	if most := int(r.GetMaxEntries()); most > 0 && len(snapshots) > most {
		snapshots, response.NextToken = snapshots[:most], tokenPrefix+snapshots[most].Name
	}
	for _, v := range snapshots {
		response.Entries = append(response.Entries, &spec.ListSnapshotsResponse_Entry{Snapshot: snapshotOf(v)})
	}
	return response, nil
}
