package csi_test

import (
	"context"
	"path/filepath"
	"testing"
	"time"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/driver/csi"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/testbed"
)

func (f *volumes) SnapshotTogether(_ context.Context, _ string, requests []model.SnapshotRequest) (taken []model.Volume, _ error) {
	for _, r := range requests {
		f.held[r.Name] = model.Volume{Name: r.Name, CopyOf: r.Source, State: model.VolumeReady, SnapshotTime: time.Unix(1, 0)}
		taken = append(taken, f.held[r.Name])
	}
	return taken, nil
}

func TestAGroupIsErasedOnlyByARequestThatListsExactlyItsSnapshots(t *testing.T) {
	f, path := &volumes{held: map[string]model.Volume{}}, filepath.Join(t.TempDir(), "csi.sock")
	testbed.ServeGRPC(t, csi.NewServer(f), path)
	conn, err := socket.GRPC(path)
	testbed.Check(t, err)
	defer conn.Close()
	client, ctx := spec.NewGroupControllerClient(conn), t.Context()
	create := func(name string, sources ...string) (ids []string, _ error) {
		reply, err := client.CreateVolumeGroupSnapshot(ctx, &spec.CreateVolumeGroupSnapshotRequest{Name: name, SourceVolumeIds: sources})
		for _, s := range reply.GetGroupSnapshot().GetSnapshots() {
			ids = append(ids, s.GetSnapshotId())
		}
		return ids, err
	}
	own, err := create("g", "data", "wal")
	testbed.Check(t, err)
	other, err := create("h", "data")
	testbed.Check(t, err)
	wantCode(t, failureOf(create("g", "data")), codes.AlreadyExists)
	wantCode(t, failureOf(create("i", "data", "data")), codes.InvalidArgument)
	wantCode(t, failureOf(create("i")), codes.InvalidArgument)

	get := func(group string, ids []string) error {
		return failureOf(client.GetVolumeGroupSnapshot(ctx, &spec.GetVolumeGroupSnapshotRequest{GroupSnapshotId: group, SnapshotIds: ids}))
	}
	testbed.Check(t, get("g", own))
	wantCode(t, get("g", other), codes.InvalidArgument)
	wantCode(t, get("i", nil), codes.NotFound)

	erase := func(ids ...string) error {
		return failureOf(client.DeleteVolumeGroupSnapshot(ctx, &spec.DeleteVolumeGroupSnapshotRequest{GroupSnapshotId: "g", SnapshotIds: ids}))
	}
	wantCode(t, erase(own[0]), codes.InvalidArgument)
	wantCode(t, erase(own[0], own[1], other[0]), codes.InvalidArgument)
	testbed.Check(t, erase(own...))
	f.wantChanges(t, deletion{own[0], true}, deletion{own[1], true})
}
