package csi

import (
	"context"
	"slices"
	"strings"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	"berth.io/berth/internal/model"
)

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
