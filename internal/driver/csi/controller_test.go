package csi_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/driver/csi"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/testbed"
)

// volumes holds a fixed set, and records the changes that it is asked for.
type volumes struct {
	held  map[string]model.Volume
	nodes []placement.Node
	// outcome, if set, decides each change.
	outcome func(name string) error

	mu      sync.Mutex
	changes []any
}

type creation struct {
	placement.Demand
	Nodes []string
}

type deletion struct {
	Name     string
	Snapshot bool
}

var taken = time.Unix(1_700_000_000, 0)

func someVolumes() *volumes {
	f := &volumes{held: map[string]model.Volume{}}
	for _, v := range []model.Volume{
		{Name: "data", FSType: "ext4"}, {Name: "raw"}, {Name: "secret", FSType: "ext4", Encrypted: true},
		{Name: "snap-1", FSType: "ext4", CopyOf: "data", SnapshotTime: taken},
		{Name: "snap-2", CopyOf: "raw", SnapshotTime: taken},
		{Name: "snap-3", FSType: "ext4", CopyOf: "data", SnapshotTime: taken},
	} {
		v.Node, v.Pool, v.SizeBytes, v.State = "a", "fast", units.Gi, model.VolumeReady
		f.held[v.Name] = v
	}
	return f
}

func (f *volumes) change(name string, what any) error {
	f.mu.Lock()
	f.changes = append(f.changes, what)
	f.mu.Unlock()
	if f.outcome == nil {
		return nil
	}
	return f.outcome(name)
}

func (f *volumes) wantChanges(t *testing.T, want ...any) {
	t.Helper()
	f.mu.Lock()
	defer f.mu.Unlock()
	testbed.WantEqual(t, "the changes", f.changes, want)
}

func (f *volumes) Create(_ context.Context, d placement.Demand, nodes []string) (model.Volume, error) {
	return model.Volume{Name: d.Name, Pool: d.Pool, Node: "a", SizeBytes: d.Size()}, f.change(d.Name, creation{d, nodes})
}

func (f *volumes) Delete(_ context.Context, name string, snapshot bool) error {
	return f.change(name, deletion{name, snapshot})
}

func (f *volumes) Expand(_ context.Context, name string, bytes, _ int64) (model.Volume, error) {
	v := f.held[name]
	v.SizeBytes = bytes
	return v, f.change(name, bytes)
}

func (f *volumes) Snapshot(_ context.Context, r model.SnapshotRequest) (model.Volume, error) {
	return f.held[r.Name], f.change(r.Name, r)
}

func (f *volumes) Get(_ context.Context, name string) (model.Volume, error) {
	if v, ok := f.held[name]; ok {
		return v, nil
	}
	return model.Volume{}, model.ErrNotFound
}

func (f *volumes) Snapshots(context.Context) ([]model.Volume, error) {
	return slices.DeleteFunc(slices.Collect(maps.Values(f.held)), func(v model.Volume) bool { return !v.IsSnapshot() }), nil
}

func (f *volumes) Capacity(_ context.Context, node string) ([]placement.Node, error) {
	return slices.DeleteFunc(slices.Clone(f.nodes), func(n placement.Node) bool { return node != "" && n.ID != node }), nil
}

func (f *volumes) serve(t *testing.T) spec.ControllerClient {
	path := filepath.Join(t.TempDir(), "csi.sock")
	testbed.ServeGRPC(t, csi.NewServer(f), path)
	conn, err := socket.GRPC(path)
	testbed.Check(t, err)
	t.Cleanup(func() { testbed.Check(t, conn.Close()) })
	return spec.NewControllerClient(conn)
}

func wantCode(t *testing.T, err error, want codes.Code) {
	t.Helper()
	if status.Code(err) != want {
		t.Errorf("got %v, want %s", err, want)
	}
}

func mounted(fsType string, flags ...string) *spec.VolumeCapability {
	return &spec.VolumeCapability{
		AccessType: &spec.VolumeCapability_Mount{Mount: &spec.VolumeCapability_MountVolume{FsType: fsType, MountFlags: flags}},
		AccessMode: &spec.VolumeCapability_AccessMode{Mode: spec.VolumeCapability_AccessMode_SINGLE_NODE_WRITER},
	}
}

func block() *spec.VolumeCapability {
	c := mounted("")
	c.AccessType = &spec.VolumeCapability_Block{Block: &spec.VolumeCapability_BlockVolume{}}
	return c
}

func shared() *spec.VolumeCapability {
	c := mounted("")
	c.AccessMode.Mode = spec.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER
	return c
}

func on(node string) *spec.Topology {
	return &spec.Topology{Segments: map[string]string{v1alpha1.TopologyKey: node}}
}

type request = spec.CreateVolumeRequest

func create(name string) *request {
	return &request{
		Name: name, Parameters: map[string]string{v1alpha1.PoolParameter: "fast"},
		VolumeCapabilities: []*spec.VolumeCapability{mounted("")}, CapacityRange: &spec.CapacityRange{RequiredBytes: units.Gi},
	}
}

func fromSnapshot(name string) *spec.VolumeContentSource {
	return &spec.VolumeContentSource{Type: &spec.VolumeContentSource_Snapshot{Snapshot: &spec.VolumeContentSource_SnapshotSource{SnapshotId: name}}}
}

func fromVolume(name string) *spec.VolumeContentSource {
	return &spec.VolumeContentSource{Type: &spec.VolumeContentSource_Volume{Volume: &spec.VolumeContentSource_VolumeSource{VolumeId: name}}}
}

func TestAVolumeIsMadeForItsClaimWithThePreferredNodeFirst(t *testing.T) {
	f, r := someVolumes(), create("new")
	r.CapacityRange = &spec.CapacityRange{RequiredBytes: units.Gi - 5, LimitBytes: 2 * units.Gi}
	r.VolumeCapabilities = append(r.VolumeCapabilities, mounted("xfs"))
	r.Parameters[placement.ClaimNamespaceParameter], r.Parameters[placement.ClaimNameParameter] = "shop", "orders"
	r.AccessibilityRequirements = &spec.TopologyRequirement{Requisite: []*spec.Topology{on("b")}, Preferred: []*spec.Topology{on("a")}}
	reply, err := f.serve(t).CreateVolume(t.Context(), r)
	testbed.Check(t, err)
	f.wantChanges(t, creation{placement.Demand{
		Name: "new", ClaimNamespace: "shop", ClaimName: "orders", Pool: "fast", Bytes: units.Gi - 5, LimitBytes: 2 * units.Gi, FSType: "xfs",
	}, []string{"a", "b"}})
	v := reply.Volume
	if v.VolumeId != "new" || v.CapacityBytes != units.Gi || v.VolumeContext[v1alpha1.PoolParameter] != "fast" || !maps.Equal(v.AccessibleTopology[0].Segments, on("a").Segments) {
		t.Errorf("the volume is %v", v)
	}
}

func TestARequestThatCannotBeMetMakesNothing(t *testing.T) {
	capabilities := func(all ...*spec.VolumeCapability) func(*request) {
		return func(r *request) { r.VolumeCapabilities = all }
	}
	source := func(s *spec.VolumeContentSource) func(*request) {
		return func(r *request) { r.VolumeContentSource = s }
	}
	f := someVolumes()
	client := f.serve(t)
	for name, c := range map[string]struct {
		edit func(*request)
		want codes.Code
	}{
		"no name":                {func(r *request) { r.Name = "" }, codes.InvalidArgument},
		"no pool":                {func(r *request) { r.Parameters = nil }, codes.InvalidArgument},
		"a misspelt parameter":   {func(r *request) { r.Parameters["encrypt"] = "true" }, codes.InvalidArgument},
		"an attributes class":    {func(r *request) { r.MutableParameters = map[string]string{"iops": "5"} }, codes.InvalidArgument},
		"a limit below the size": {func(r *request) { r.CapacityRange.LimitBytes = units.Mi }, codes.OutOfRange},
		"a negative size":        {func(r *request) { r.CapacityRange.RequiredBytes = -1 }, codes.OutOfRange},
		"no capability":          {capabilities(), codes.InvalidArgument},
		"no access type":         {capabilities(&spec.VolumeCapability{}), codes.InvalidArgument},
		"many nodes":             {capabilities(mounted(""), shared()), codes.InvalidArgument},
		"raw and mounted":        {capabilities(mounted(""), block()), codes.InvalidArgument},
		"two filesystems":        {capabilities(mounted("ext4"), mounted("xfs")), codes.InvalidArgument},
		"an unknown filesystem":  {capabilities(mounted("vfat")), codes.InvalidArgument},
		"another device":         {capabilities(mounted("xfs", "noatime,logdev=other")), codes.InvalidArgument},
		"an unnamed source":      {source(fromVolume("")), codes.InvalidArgument},
		"a missing source":       {source(fromSnapshot("gone")), codes.NotFound},
		"a volume as a snapshot": {source(fromSnapshot("data")), codes.NotFound},
		"a snapshot as a volume": {source(fromVolume("snap-1")), codes.NotFound},
		"a filesystem from raw":  {source(fromVolume("raw")), codes.InvalidArgument},
		"plain from encrypted":   {source(fromVolume("secret")), codes.InvalidArgument},
		"smaller than its source": {func(r *request) {
			r.VolumeContentSource, r.CapacityRange.RequiredBytes = fromVolume("data"), 100*units.Mi
		}, codes.OutOfRange},
	} {
		t.Run(name, func(t *testing.T) {
			r := create("new")
			c.edit(r)
			_, err := client.CreateVolume(t.Context(), r)
			wantCode(t, err, c.want)
			f.wantChanges(t)
		})
	}
}

func TestACopyGoesBesideItsSourceAndDefaultsToItsSize(t *testing.T) {
	for name, source := range map[string]*spec.VolumeContentSource{"data": fromVolume("data"), "snap-1": fromSnapshot("snap-1")} {
		f, r := someVolumes(), create("new")
		r.VolumeContentSource, r.CapacityRange = source, nil
		reply, err := f.serve(t).CreateVolume(t.Context(), r)
		testbed.Check(t, err)
		f.wantChanges(t, creation{Demand: placement.Demand{Name: "new", Pool: "fast", Bytes: units.Gi, FSType: "ext4", Source: name, SourceNode: "a"}})
		// The provisioner deletes a volume whose reply lacks the source.
		testbed.WantEqual(t, "the source in the reply", reply.Volume.ContentSource.String(), source.String())
	}
}

func TestOnlyAFinishedCopyOutlivesItsSource(t *testing.T) {
	for state, want := range map[model.VolumeState]codes.Code{model.VolumeReady: codes.OK, model.VolumeReserved: codes.NotFound} {
		f, r := someVolumes(), create("copy")
		f.held["copy"], r.VolumeContentSource = model.Volume{Name: "copy", State: state}, fromSnapshot("gone")
		_, err := f.serve(t).CreateVolume(t.Context(), r)
		wantCode(t, err, want)
	}
}

func TestEachFailureHasTheCodeThatTheSidecarsActOn(t *testing.T) {
	for failure, want := range map[error]codes.Code{
		new(placement.Misfit): codes.ResourceExhausted, new(placement.TooSmall): codes.OutOfRange, model.ErrOutOfRange: codes.OutOfRange,
		model.ErrInvalid: codes.InvalidArgument, model.ErrConflict: codes.AlreadyExists, model.ErrNotFound: codes.NotFound,
		model.ErrInUse: codes.FailedPrecondition, syscall.EBUSY: codes.FailedPrecondition, model.ErrMissing: codes.Unavailable,
		context.Canceled: codes.Canceled, context.DeadlineExceeded: codes.DeadlineExceeded,
		// ResourceExhausted would send the claim to another node, and leave what was made here.
		syscall.ENOSPC: codes.Internal, errors.New("the disk is on fire"): codes.Internal,
	} {
		f := someVolumes()
		f.outcome = func(name string) error { return fmt.Errorf("volume %s: %w", name, failure) }
		_, err := f.serve(t).CreateVolume(t.Context(), create("new"))
		wantCode(t, err, want)
		testbed.WantError(t, err, "volume new: "+failure.Error())
	}
}

func TestASnapshotThatDoesNotFitFailsForGood(t *testing.T) {
	for _, failure := range []error{new(placement.Misfit), status.Error(codes.ResourceExhausted, "full")} {
		f := someVolumes()
		f.outcome = func(string) error { return failure }
		_, err := f.serve(t).CreateSnapshot(t.Context(), &spec.CreateSnapshotRequest{Name: "new", SourceVolumeId: "data"})
		wantCode(t, err, codes.FailedPrecondition)
	}
}

func TestASnapshotIsReadyOnlyOnceItIsMade(t *testing.T) {
	for state, ready := range map[model.VolumeState]bool{model.VolumeReady: true, model.VolumeReserved: false} {
		f := someVolumes()
		f.held["new"] = model.Volume{Name: "new", CopyOf: "data", SizeBytes: units.Gi, SnapshotTime: taken, State: state}
		reply, err := f.serve(t).CreateSnapshot(t.Context(), &spec.CreateSnapshotRequest{Name: "new", SourceVolumeId: "data", Parameters: map[string]string{
			"csi.storage.k8s.io/volumesnapshot/namespace": "shop", "csi.storage.k8s.io/volumesnapshot/name": "nightly", "pool": "slow",
		}})
		testbed.Check(t, err)
		f.wantChanges(t, model.SnapshotRequest{Name: "new", Source: "data", Pool: "slow", ObjectNamespace: "shop", ObjectName: "nightly"})
		if s := reply.Snapshot; s.ReadyToUse != ready || s.SourceVolumeId != "data" || s.SizeBytes != units.Gi || !s.CreationTime.AsTime().Equal(taken) {
			t.Errorf("a snapshot that is %s is reported as %v", state, s)
		}
	}
}

func failureOf[T any](_ T, err error) error { return err }

func TestAnIncompleteRequestChangesNothing(t *testing.T) {
	f := someVolumes()
	client, ctx := f.serve(t), t.Context()
	for _, err := range []error{
		failureOf(client.DeleteVolume(ctx, &spec.DeleteVolumeRequest{})),
		failureOf(client.DeleteSnapshot(ctx, &spec.DeleteSnapshotRequest{})),
		failureOf(client.CreateSnapshot(ctx, &spec.CreateSnapshotRequest{Name: "new"})),
		failureOf(client.CreateSnapshot(ctx, &spec.CreateSnapshotRequest{Name: "new", SourceVolumeId: "data", Parameters: map[string]string{"size": "1Gi"}})),
		failureOf(client.ControllerExpandVolume(ctx, &spec.ControllerExpandVolumeRequest{VolumeId: "data"})),
		failureOf(client.ValidateVolumeCapabilities(ctx, &spec.ValidateVolumeCapabilitiesRequest{VolumeId: "data"})),
		failureOf(client.ListSnapshots(ctx, &spec.ListSnapshotsRequest{MaxEntries: -1})),
	} {
		wantCode(t, err, codes.InvalidArgument)
	}
	f.wantChanges(t)
}

func TestADeletionSaysWhichKindItMeansAndReportsItsFailure(t *testing.T) {
	f := someVolumes()
	f.outcome = func(string) error { return model.ErrInUse }
	client := f.serve(t)
	wantCode(t, failureOf(client.DeleteVolume(t.Context(), &spec.DeleteVolumeRequest{VolumeId: "x"})), codes.FailedPrecondition)
	wantCode(t, failureOf(client.DeleteSnapshot(t.Context(), &spec.DeleteSnapshotRequest{SnapshotId: "x"})), codes.FailedPrecondition)
	f.wantChanges(t, deletion{"x", false}, deletion{"x", true})
}

func TestTheNodeIsAskedToGrowOnlyWhatIsLeftToGrow(t *testing.T) {
	f := someVolumes()
	f.held["mounted"] = model.Volume{Reason: "its filesystem has yet to grow"}
	client := f.serve(t)
	for name, want := range map[string]bool{"data": false, "mounted": true} {
		reply, err := client.ControllerExpandVolume(t.Context(), &spec.ControllerExpandVolumeRequest{VolumeId: name, CapacityRange: &spec.CapacityRange{RequiredBytes: 2 * units.Gi}})
		if reply.GetCapacityBytes() != 2*units.Gi || reply.GetNodeExpansionRequired() != want {
			t.Errorf("%s: got %v, %v", name, reply, err)
		}
	}
}

func TestACallHoldsUpOnlyChangesToItsOwnVolume(t *testing.T) {
	f, entered, leave := someVolumes(), make(chan struct{}), make(chan struct{})
	stall := sync.OnceFunc(func() { close(entered); <-leave })
	f.outcome = func(name string) error {
		if name == "data" {
			stall()
		}
		return nil
	}
	client, ctx := f.serve(t), t.Context()
	remove := func(name string) error {
		return failureOf(client.DeleteVolume(ctx, &spec.DeleteVolumeRequest{VolumeId: name}))
	}
	first := make(chan error)
	go func() { first <- failureOf(client.CreateVolume(ctx, create("data"))) }()
	<-entered
	wantCode(t, remove("data"), codes.Aborted)
	wantCode(t, remove("raw"), codes.OK)
	wantCode(t, failureOf(client.ValidateVolumeCapabilities(ctx, &spec.ValidateVolumeCapabilitiesRequest{
		VolumeId: "data", VolumeCapabilities: []*spec.VolumeCapability{mounted("")},
	})), codes.OK)
	close(leave)
	testbed.Check(t, <-first, remove("data"))
}

func TestAVolumeIsConfirmedOnlyForWhatItHolds(t *testing.T) {
	client := someVolumes().serve(t)
	for _, c := range []struct {
		volume     string
		capability *spec.VolumeCapability
		want       bool
	}{
		{"data", mounted(""), true}, {"data", mounted("ext4"), true}, {"raw", block(), true},
		{"data", mounted("xfs"), false}, {"data", block(), false}, {"raw", mounted(""), false}, {"data", shared(), false},
	} {
		reply, err := client.ValidateVolumeCapabilities(t.Context(), &spec.ValidateVolumeCapabilitiesRequest{VolumeId: c.volume, VolumeCapabilities: []*spec.VolumeCapability{c.capability}})
		if err != nil || (reply.Confirmed != nil) != c.want || (reply.Message == "") != c.want {
			t.Errorf("%s as %v: got %v, %v", c.volume, c.capability, reply, err)
		}
	}
}

func TestSnapshotsAreListedInPagesWithNoneLostOrRepeated(t *testing.T) {
	client := someVolumes().serve(t)
	for want, r := range map[string]*spec.ListSnapshotsRequest{
		"[[snap-1 snap-2 snap-3]]":   {},
		"[[snap-1 snap-2] [snap-3]]": {MaxEntries: 2},
		"[[snap-1] [snap-3]]":        {MaxEntries: 1, SourceVolumeId: "data"},
		"[[snap-2]]":                 {SnapshotId: "snap-2"},
		"[[]]":                       {SnapshotId: "data"},
	} {
		var pages [][]string
		for more := true; more; more = r.StartingToken != "" {
			reply, err := client.ListSnapshots(t.Context(), r)
			testbed.Check(t, err)
			var page []string
			for _, entry := range reply.Entries {
				page = append(page, entry.Snapshot.SnapshotId)
			}
			pages, r.StartingToken = append(pages, page), reply.NextToken
		}
		testbed.WantEqual(t, "the pages", fmt.Sprint(pages), want)
	}
	wantCode(t, failureOf(client.ListSnapshots(t.Context(), &spec.ListSnapshotsRequest{StartingToken: "7"})), codes.Aborted)
}

func TestCapacityIsTheSumAndTheLargestVolumeIsNot(t *testing.T) {
	pool := func(name string, sizes ...int64) placement.Pool {
		p := placement.Pool{Name: name, Kind: placement.Whole, Via: []v1alpha1.Door{v1alpha1.DoorCSI}}
		for _, size := range sizes {
			p.Disks = append(p.Disks, placement.Disk{ID: fmt.Sprint(size), Bytes: size * units.Gi})
		}
		return p
	}
	f := someVolumes()
	f.nodes = []placement.Node{{ID: "a", Pools: []placement.Pool{pool("fast", 1, 2), pool("slow", 8)}}, {ID: "b", Pools: []placement.Pool{pool("fast", 4)}}}
	client := f.serve(t)
	for _, c := range []struct {
		node, pool    string
		free, largest int64
	}{{"a", "fast", 3, 2}, {"a", "", 11, 8}, {"", "fast", 7, 4}, {"b", "slow", 0, 0}, {"c", "fast", 0, 0}} {
		reply, err := client.GetCapacity(t.Context(), &spec.GetCapacityRequest{AccessibleTopology: on(c.node), Parameters: map[string]string{v1alpha1.PoolParameter: c.pool}})
		if err != nil || reply.AvailableCapacity != c.free*units.Gi || reply.MaximumVolumeSize.GetValue() != c.largest*units.Gi {
			t.Errorf("%+v: got %v, %v", c, reply, err)
		}
	}
}
