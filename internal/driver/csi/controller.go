package csi

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"syscall"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage"
)

// Volumes is what the controller service works on: one node's ledger, or a
// cluster's Volume objects. Its errors are those of storage.Engine.
type Volumes interface {
	// Create makes a volume on one of the nodes, the preferred first, or on any
	// if none is named. It returns a *placement.Misfit only if nothing is left of it.
	Create(ctx context.Context, demand placement.Demand, nodes []string) (model.Volume, error)
	// Delete erases a volume or a snapshot, if there is one. It never takes either for the other.
	Delete(ctx context.Context, name string, snapshot bool) error
	// Expand and Snapshot are storage.Engine's.
	Expand(ctx context.Context, name string, bytes, limitBytes int64) (model.Volume, error)
	Snapshot(ctx context.Context, request model.SnapshotRequest) (model.Volume, error)
	// SnapshotTogether takes a group's snapshots at one moment, all or none, and returns them in the order of the requests.
	SnapshotTogether(ctx context.Context, group string, requests []model.SnapshotRequest) ([]model.Volume, error)
	// Get returns a volume or a snapshot, or storage.ErrNotFound.
	Get(ctx context.Context, name string) (model.Volume, error)
	// Snapshots lists the snapshots that have been taken, in any order.
	Snapshots(ctx context.Context) ([]model.Volume, error)
	// Capacity returns the space on the named node, or on each if the name is empty.
	Capacity(ctx context.Context, node string) ([]placement.Node, error)
}

// local is the Volumes of one node.
type local struct{ core *storage.Engine }

func (l local) Create(ctx context.Context, demand placement.Demand, nodes []string) (model.Volume, error) {
	if len(nodes) > 0 && !slices.Contains(nodes, l.core.NodeID()) {
		return model.Volume{}, status.Errorf(codes.ResourceExhausted, "this is node %q, and the volume must be on one of %q", l.core.NodeID(), nodes)
	}
	v, err := l.core.Volumes.Create(ctx, demand)
	if _, gone := l.core.Volumes.Get(demand.Name); errors.Is(err, syscall.ENOSPC) && gone != nil {
		err = status.Error(codes.ResourceExhausted, err.Error())
	}
	return v, err
}

func (l local) Delete(ctx context.Context, name string, snapshot bool) error {
	if v, absent := l.core.Volumes.Get(name); absent == nil && v.IsSnapshot() != snapshot {
		return nil
	}
	return l.core.Volumes.Delete(ctx, name)
}

func (l local) Snapshots(context.Context) ([]model.Volume, error) {
	return slices.DeleteFunc(l.core.View().Records(), func(v model.Volume) bool { return !v.IsSnapshot() || v.State != model.VolumeReady }), nil
}

func (l local) Expand(ctx context.Context, name string, bytes, limitBytes int64) (model.Volume, error) {
	return l.core.Volumes.Expand(ctx, name, bytes, limitBytes)
}

func (l local) Snapshot(ctx context.Context, request model.SnapshotRequest) (model.Volume, error) {
	return l.core.Volumes.Snapshot(ctx, request)
}

func (l local) Get(_ context.Context, name string) (model.Volume, error) {
	return l.core.Volumes.Get(name)
}

func (l local) Capacity(_ context.Context, node string) ([]placement.Node, error) {
	if node != "" && node != l.core.NodeID() {
		return nil, nil
	}
	return []placement.Node{l.core.Capacity()}, nil
}

type controller struct {
	spec.UnimplementedControllerServer
	volumes Volumes
}

func (controller) ControllerGetCapabilities(context.Context, *spec.ControllerGetCapabilitiesRequest) (*spec.ControllerGetCapabilitiesResponse, error) {
	response := &spec.ControllerGetCapabilitiesResponse{}
	for _, kind := range []spec.ControllerServiceCapability_RPC_Type{
		spec.ControllerServiceCapability_RPC_CREATE_DELETE_VOLUME,
		spec.ControllerServiceCapability_RPC_GET_CAPACITY,
		spec.ControllerServiceCapability_RPC_SINGLE_NODE_MULTI_WRITER,
		spec.ControllerServiceCapability_RPC_EXPAND_VOLUME,
		spec.ControllerServiceCapability_RPC_CREATE_DELETE_SNAPSHOT,
		spec.ControllerServiceCapability_RPC_LIST_SNAPSHOTS,
		spec.ControllerServiceCapability_RPC_CLONE_VOLUME,
	} {
		response.Capabilities = append(response.Capabilities, &spec.ControllerServiceCapability{
			Type: &spec.ControllerServiceCapability_Rpc{Rpc: &spec.ControllerServiceCapability_RPC{Type: kind}},
		})
	}
	return response, nil
}

func (c controller) CreateVolume(ctx context.Context, r *spec.CreateVolumeRequest) (*spec.CreateVolumeResponse, error) {
	demand, err := demandOf(r)
	if err != nil {
		return nil, err
	}
	if demand, err = c.withSource(ctx, demand, r.GetVolumeContentSource()); err != nil {
		return nil, err
	}
	var nodes []string
	for _, t := range slices.Concat(r.GetAccessibilityRequirements().GetPreferred(), r.GetAccessibilityRequirements().GetRequisite()) {
		nodes = append(nodes, t.GetSegments()[v1alpha1.TopologyKey])
	}
	v, err := c.volumes.Create(ctx, demand, nodes)
	if err != nil {
		return nil, err
	}
	return &spec.CreateVolumeResponse{Volume: &spec.Volume{
		VolumeId: v.Name, VolumeContext: v.Attributes(), ContentSource: r.GetVolumeContentSource(),
		CapacityBytes: v.SizeBytes, AccessibleTopology: []*spec.Topology{topology(v.Node)},
	}}, nil
}

func topology(node string) *spec.Topology {
	return &spec.Topology{Segments: map[string]string{v1alpha1.TopologyKey: node}}
}

func demandOf(r *spec.CreateVolumeRequest) (d placement.Demand, err error) {
	switch {
	case len(r.GetVolumeCapabilities()) == 0:
		return d, invalid("the request has no volume capabilities")
	case len(r.GetMutableParameters()) > 0:
		return d, invalid("a VolumeAttributesClass is not supported")
	}
	block, fsType := r.GetVolumeCapabilities()[0].GetBlock() != nil, ""
	for _, c := range r.GetVolumeCapabilities() {
		if err := checkCapability(c); err != nil {
			return d, err
		}
		if readOnlyMany(c) && r.GetVolumeContentSource() == nil {
			return d, invalid("%v", placement.ErrReadOnlyEmpty)
		}
		wanted := c.GetMount().GetFsType()
		if fsType = cmp.Or(fsType, wanted); block != (c.GetBlock() != nil) || wanted != "" && wanted != fsType {
			return d, invalid("a volume is either raw or has one filesystem")
		}
	}
	if d, err = placement.FromParameters(r.GetParameters(), block, fsType); err != nil {
		return d, invalid("%v", err)
	}
	d.Name, d.Bytes, d.LimitBytes = r.GetName(), r.GetCapacityRange().GetRequiredBytes(), r.GetCapacityRange().GetLimitBytes()
	if err := d.CheckSize(); err != nil {
		return d, status.Error(codes.OutOfRange, err.Error())
	}
	return d, nil
}

func (c controller) DeleteVolume(ctx context.Context, r *spec.DeleteVolumeRequest) (*spec.DeleteVolumeResponse, error) {
	return &spec.DeleteVolumeResponse{}, c.volumes.Delete(ctx, r.GetVolumeId(), false)
}

func (c controller) ValidateVolumeCapabilities(ctx context.Context, r *spec.ValidateVolumeCapabilitiesRequest) (*spec.ValidateVolumeCapabilitiesResponse, error) {
	if r.GetVolumeId() == "" || len(r.GetVolumeCapabilities()) == 0 {
		return nil, invalid("the request needs a volume and capabilities")
	}
	v, err := c.volumes.Get(ctx, r.GetVolumeId())
	if err != nil {
		return nil, err
	}
	for _, capability := range r.GetVolumeCapabilities() {
		if err := cmp.Or(checkCapability(capability), checkFit(v, capability)); err != nil {
			return &spec.ValidateVolumeCapabilitiesResponse{Message: status.Convert(err).Message()}, nil
		}
	}
	return &spec.ValidateVolumeCapabilitiesResponse{
		Confirmed: &spec.ValidateVolumeCapabilitiesResponse_Confirmed{VolumeCapabilities: r.GetVolumeCapabilities()},
	}, nil
}

// GetCapacity counts every pool if the parameters name none.
func (c controller) GetCapacity(ctx context.Context, r *spec.GetCapacityRequest) (*spec.GetCapacityResponse, error) {
	nodes, err := c.volumes.Capacity(ctx, r.GetAccessibleTopology().GetSegments()[v1alpha1.TopologyKey])
	if err != nil {
		return nil, err
	}
	var free, largest int64
	wanted := r.GetParameters()[v1alpha1.PoolParameter]
	for _, node := range nodes {
		for _, pool := range node.Pools {
			if wanted == "" || wanted == pool.Name {
				free, largest = free+pool.FreeBytes(), max(largest, pool.LargestBytes())
			}
		}
	}
	return &spec.GetCapacityResponse{AvailableCapacity: free, MaximumVolumeSize: wrapperspb.Int64(largest)}, nil
}
