package server

import (
	"context"
	"fmt"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
)

const (
	// MaxListSize is the largest device list, in bytes, that a kubelet reads.
	MaxListSize = 4 << 20
	// MaxIDLength is the longest device ID that the API allows.
	MaxIDLength = 63
	// MaxShares is the longest list of numbered shares, such as FUSE's, that fits
	// MaxListSize while Unhealthy, the longer of the two words.
	MaxShares = 165_592
)

// list is one version of the device list. It never changes.
type list struct {
	devices  []*pluginapi.Device
	health   map[string]string
	replaced chan struct{}
}

// SetDevices replaces the device list, and sends it to the kubelet if it
// differs. It never blocks. The caller must not change devices afterwards. A
// list that a kubelet could not take is refused, and the last one stays.
func (s *Server) SetDevices(devices []*pluginapi.Device) error {
	next := &list{devices: devices, health: make(map[string]string, len(devices)), replaced: make(chan struct{})}
	for _, d := range devices {
		if d.ID == "" || len(d.ID) > MaxIDLength {
			return fmt.Errorf("%s: device ID %q must have 1 to %d characters", s.config.Resource, d.ID, MaxIDLength)
		}
		if _, twice := next.health[d.ID]; twice {
			return fmt.Errorf("%s: two devices have the ID %q", s.config.Resource, d.ID)
		}
		next.health[d.ID] = d.Health
	}
	if proto.Size(&pluginapi.ListAndWatchResponse{Devices: devices}) > MaxListSize {
		return fmt.Errorf("%s: a list of %d devices passes the kubelet's limit of 4 MiB", s.config.Resource, len(devices))
	}
	s.listMu.Lock()
	defer s.listMu.Unlock()
	if !slices.EqualFunc(s.list.devices, devices, sameDevice) {
		close(s.list.replaced)
		s.list = next
	}
	return nil
}

func sameDevice(a, b *pluginapi.Device) bool {
	return a.ID == b.ID && a.Health == b.Health &&
		slices.EqualFunc(a.Topology.GetNodes(), b.Topology.GetNodes(), func(a, b *pluginapi.NUMANode) bool { return a.ID == b.ID })
}

func (s *Server) currentList() *list {
	s.listMu.Lock()
	defer s.listMu.Unlock()
	return s.list
}

func (s *Server) options() *pluginapi.DevicePluginOptions {
	return &pluginapi.DevicePluginOptions{
		PreStartRequired:                s.config.PreStart != nil,
		GetPreferredAllocationAvailable: s.config.Prefer != nil,
	}
}

// GetDevicePluginOptions says which optional calls the kubelet should make.
func (s *Server) GetDevicePluginOptions(context.Context, *pluginapi.Empty) (*pluginapi.DevicePluginOptions, error) {
	return s.options(), nil
}

// ListAndWatch sends the device list now and whenever it changes, until the
// stream ends. A slow reader skips to the newest.
func (s *Server) ListAndWatch(_ *pluginapi.Empty, stream pluginapi.DevicePlugin_ListAndWatchServer) error {
	for {
		current := s.currentList()
		if err := stream.Send(&pluginapi.ListAndWatchResponse{Devices: current.devices}); err != nil {
			return err
		}
		select {
		case <-current.replaced:
		case <-stream.Context().Done():
			return nil
		}
	}
}

// GetPreferredAllocation asks Config.Prefer. Without it, any devices will do.
func (s *Server) GetPreferredAllocation(_ context.Context, request *pluginapi.PreferredAllocationRequest) (*pluginapi.PreferredAllocationResponse, error) {
	prefer := s.config.Prefer
	if prefer == nil {
		prefer = firstAvailable
	}
	response := new(pluginapi.PreferredAllocationResponse)
	for _, r := range request.GetContainerRequests() {
		response.ContainerResponses = append(response.ContainerResponses, &pluginapi.ContainerPreferredAllocationResponse{
			DeviceIDs: prefer(r.AvailableDeviceIDs, r.MustIncludeDeviceIDs, max(0, int(r.AllocationSize))),
		})
	}
	return response, nil
}

func firstAvailable(available, mustInclude []string, size int) []string {
	ids := slices.Clone(mustInclude)
	for _, id := range available {
		if len(ids) < size && !slices.Contains(mustInclude, id) {
			ids = append(ids, id)
		}
	}
	return ids
}

// Allocate refuses devices that are not listed as Healthy, and otherwise asks
// Config.Allocate for each container.
func (s *Server) Allocate(ctx context.Context, request *pluginapi.AllocateRequest) (*pluginapi.AllocateResponse, error) {
	current := s.currentList()
	for _, r := range request.GetContainerRequests() {
		for _, id := range r.DevicesIds {
			switch health, listed := current.health[id]; {
			case !listed:
				return nil, status.Errorf(codes.NotFound, "%s has no device %q", s.config.Resource, id)
			case health != pluginapi.Healthy:
				return nil, status.Errorf(codes.FailedPrecondition, "device %q of %s is unhealthy", id, s.config.Resource)
			}
		}
	}
	response := new(pluginapi.AllocateResponse)
	for _, r := range request.GetContainerRequests() {
		one, err := s.config.Allocate(ctx, r.DevicesIds)
		if err != nil {
			return nil, err
		}
		response.ContainerResponses = append(response.ContainerResponses, one)
	}
	return response, nil
}

// PreStartContainer runs Config.PreStart, if there is one.
func (s *Server) PreStartContainer(ctx context.Context, request *pluginapi.PreStartContainerRequest) (*pluginapi.PreStartContainerResponse, error) {
	if s.config.PreStart != nil {
		if err := s.config.PreStart(ctx, request.GetDevicesIds()); err != nil {
			return nil, err
		}
	}
	return new(pluginapi.PreStartContainerResponse), nil
}
