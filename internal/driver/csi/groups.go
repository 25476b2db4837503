package csi

import (
	"context"
	"fmt"
	"slices"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/protobuf/types/known/timestamppb"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/snapshot"
)

// groupNamespaceParameter is added by Kubernetes' snapshotter.
const groupNamespaceParameter = "csi.storage.k8s.io/volumegroupsnapshot/namespace"

// groupController serves groups of snapshots. A group's handle is its name, and it has no record but its snapshots.
type groupController struct {
	spec.UnimplementedGroupControllerServer
	volumes Volumes
}

func (l local) SnapshotTogether(ctx context.Context, _ string, requests []model.SnapshotRequest) ([]model.Volume, error) {
	return l.core.Volumes.SnapshotTogether(ctx, requests, nil, nil)
}

func (groupController) GroupControllerGetCapabilities(context.Context, *spec.GroupControllerGetCapabilitiesRequest) (*spec.GroupControllerGetCapabilitiesResponse, error) {
	return &spec.GroupControllerGetCapabilitiesResponse{Capabilities: []*spec.GroupControllerServiceCapability{{
		Type: &spec.GroupControllerServiceCapability_Rpc{Rpc: &spec.GroupControllerServiceCapability_RPC{
			Type: spec.GroupControllerServiceCapability_RPC_CREATE_DELETE_GET_VOLUME_GROUP_SNAPSHOT,
		}},
	}}}, nil
}

func (c groupController) CreateVolumeGroupSnapshot(ctx context.Context, r *spec.CreateVolumeGroupSnapshotRequest) (*spec.CreateVolumeGroupSnapshotResponse, error) {
	sources := r.GetSourceVolumeIds()
	if len(sources) == 0 || slices.Contains(sources, "") || len(slices.Compact(slices.Sorted(slices.Values(sources)))) < len(sources) {
		return nil, invalid("the request must name source volumes, and each only once")
	}
	if err := checkSnapshotParameters(r.GetParameters()); err != nil {
		return nil, err
	}
	earlier, err := c.members(ctx, r.GetName())
	if err != nil {
		return nil, err
	}
	if slices.ContainsFunc(earlier, func(v model.Volume) bool { return !slices.Contains(sources, v.CopyOf) }) {
		return nil, fmt.Errorf("group snapshot %q %w, of other volumes", r.GetName(), model.ErrConflict)
	}
	var requests []model.SnapshotRequest
	for _, source := range sources {
		request := model.SnapshotRequest{Name: snapshot.MemberName(r.GetName(), source), Source: source, Pool: r.GetParameters()[v1alpha1.PoolParameter]}
		if request.ObjectNamespace = r.GetParameters()[groupNamespaceParameter]; request.ObjectNamespace != "" {
			request.ObjectName = request.Name
		}
		requests = append(requests, request)
	}
	taken, err := c.volumes.SnapshotTogether(ctx, r.GetName(), requests)
	if err != nil {
		return nil, asFinal(err)
	}
	return &spec.CreateVolumeGroupSnapshotResponse{GroupSnapshot: groupOf(r.GetName(), taken)}, nil
}

// members returns those of a group's snapshots that have been taken.
func (c groupController) members(ctx context.Context, group string) ([]model.Volume, error) {
	all, err := c.volumes.Snapshots(ctx)
	return slices.DeleteFunc(all, func(v model.Volume) bool { return v.Name != snapshot.MemberName(group, v.CopyOf) }), err
}

func groupOf(group string, members []model.Volume) *spec.VolumeGroupSnapshot {
	answer := &spec.VolumeGroupSnapshot{GroupSnapshotId: group, CreationTime: timestamppb.New(members[0].SnapshotTime), ReadyToUse: true}
	for _, v := range members {
		member := snapshotOf(v)
		member.GroupSnapshotId, answer.Snapshots = group, append(answer.Snapshots, member)
	}
	return answer
}

func (c groupController) GetVolumeGroupSnapshot(ctx context.Context, r *spec.GetVolumeGroupSnapshotRequest) (*spec.GetVolumeGroupSnapshotResponse, error) {
	group := r.GetGroupSnapshotId()
	if group == "" {
		return nil, invalid("the request names no group snapshot")
	}
	members, err := c.members(ctx, group)
	if err != nil {
		return nil, err
	}
	if len(members) == 0 {
		return nil, fmt.Errorf("group snapshot %q: %w", group, model.ErrNotFound)
	}
	for _, name := range r.GetSnapshotIds() {
		if !slices.ContainsFunc(members, func(v model.Volume) bool { return v.Name == name }) {
			return nil, invalid("group snapshot %q has no snapshot %q", group, name)
		}
	}
	return &spec.GetVolumeGroupSnapshotResponse{GroupSnapshot: groupOf(group, members)}, nil
}

// DeleteVolumeGroupSnapshot erases nothing unless the request lists all of the group's snapshots that are left, and no other.
func (c groupController) DeleteVolumeGroupSnapshot(ctx context.Context, r *spec.DeleteVolumeGroupSnapshotRequest) (*spec.DeleteVolumeGroupSnapshotResponse, error) {
	all, err := c.volumes.Snapshots(ctx)
	if err != nil {
		return nil, err
	}
	for _, v := range all {
		if (v.Name == snapshot.MemberName(r.GetGroupSnapshotId(), v.CopyOf)) != slices.Contains(r.GetSnapshotIds(), v.Name) {
			return nil, invalid("the request and group snapshot %q disagree on whether that has snapshot %q", r.GetGroupSnapshotId(), v.Name)
		}
	}
	for _, name := range r.GetSnapshotIds() {
		if err := c.volumes.Delete(ctx, name, true); err != nil {
			return nil, err
		}
	}
	return &spec.DeleteVolumeGroupSnapshotResponse{}, nil
}
