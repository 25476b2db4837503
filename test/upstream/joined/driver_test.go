package joined_test

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	corev1 "k8s.io/api/core/v1"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"berth.io/berth/internal/base/socket"
	"berth.io/berth/test/upstream/joined"
)

// servePlugin serves a plugin in a node's plugin registry until the scene ends, and returns its socket.
func (s *scene) servePlugin(node *joined.Node, info *registration.PluginInfo, add func(*grpc.Server)) string {
	path := filepath.Join(node.KubeletDir(), "plugins_registry", s.name+".sock")
	server := grpc.NewServer()
	registration.RegisterRegistrationServer(server, registrar{info: info})
	add(server)
	listener := must(socket.Listen(path))
	go func() { _ = server.Serve(listener) }()
	s.Cleanup(func() {
		server.Stop()
		_ = os.Remove(path) // The listener may have done so.
	})
	return path
}

type registrar struct {
	registration.UnimplementedRegistrationServer
	info *registration.PluginInfo
}

func (r registrar) GetInfo(context.Context, *registration.InfoRequest) (*registration.PluginInfo, error) {
	return r.info, nil
}

func (registrar) NotifyRegistrationStatus(context.Context, *registration.RegistrationStatus) (*registration.RegistrationStatusResponse, error) {
	return &registration.RegistrationStatusResponse{}, nil
}

// driver is a CSI driver on node-a, whose volumes are in memory. It notes each call, and
// fails the scene if it must stage or unstage a volume that the Node does not list as in use.
type driver struct {
	csi.UnimplementedIdentityServer
	csi.UnimplementedControllerServer
	csi.UnimplementedNodeServer
	s            *scene
	name, socket string
	// stuck makes unstaging fail.
	stuck atomic.Bool

	mu      sync.Mutex
	calls   []string
	mounted map[string]bool
}

func (s *scene) serveDriver() *driver {
	d := &driver{s: s, name: s.name + ".example.com", mounted: map[string]bool{}}
	d.socket = s.servePlugin(s.a, &registration.PluginInfo{Type: registration.CSIPlugin, Name: d.name, SupportedVersions: []string{"1.0.0"}}, func(server *grpc.Server) {
		csi.RegisterIdentityServer(server, d)
		csi.RegisterControllerServer(server, d)
		csi.RegisterNodeServer(server, d)
	})
	return d
}

// count returns how many calls have had all the words.
func (d *driver) count(words ...string) int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return len(slices.DeleteFunc(slices.Clone(d.calls), func(call string) bool { return !hasAll(call, words...) }))
}

func (d *driver) await(times int, words ...string) {
	d.s.Helper()
	d.s.eventually(func() error {
		if d.count(words...) >= times {
			return nil
		}
		d.mu.Lock()
		defer d.mu.Unlock()
		return errors.New("too few calls have had " + strings.Join(words, " and ") + ":\n" + strings.Join(d.calls, "\n"))
	})
}

func (d *driver) note(call string, request interface{ String() string }) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.calls = append(d.calls, call+" "+request.String())
}

// mount makes path a mount of source, or with no source not a mount.
func (d *driver) mount(path, source, fsType string, flags uintptr) (err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	switch {
	case d.mounted[path] == (source != ""):
	case source == "":
		err = unix.Unmount(path, 0)
	default:
		err = errors.Join(os.MkdirAll(path, 0o750), unix.Mount(source, path, fsType, flags, ""))
	}
	if err == nil {
		d.mounted[path] = source != ""
	}
	return err
}

func (d *driver) uniqueName(handle string) string {
	return "kubernetes.io/csi/" + d.name + "^" + handle
}

func (d *driver) wantInUse(ctx context.Context, handle string) {
	node, err := d.s.API.Nodes.Get(ctx, d.s.a.Name)
	if err == nil && !slices.Contains(node.Status.VolumesInUse, corev1.UniqueVolumeName(d.uniqueName(handle))) {
		d.s.Errorf("%s is staged or unstaged while the Node has %q in use", handle, node.Status.VolumesInUse)
	}
}

func (d *driver) GetPluginInfo(context.Context, *csi.GetPluginInfoRequest) (*csi.GetPluginInfoResponse, error) {
	return &csi.GetPluginInfoResponse{Name: d.name}, nil
}

func (*driver) GetPluginCapabilities(context.Context, *csi.GetPluginCapabilitiesRequest) (*csi.GetPluginCapabilitiesResponse, error) {
	service := &csi.PluginCapability_Service_{Service: &csi.PluginCapability_Service{Type: csi.PluginCapability_Service_CONTROLLER_SERVICE}}
	return &csi.GetPluginCapabilitiesResponse{Capabilities: []*csi.PluginCapability{{Type: service}}}, nil
}

func (*driver) Probe(context.Context, *csi.ProbeRequest) (*csi.ProbeResponse, error) {
	return &csi.ProbeResponse{}, nil
}

func (*driver) ControllerGetCapabilities(context.Context, *csi.ControllerGetCapabilitiesRequest) (*csi.ControllerGetCapabilitiesResponse, error) {
	return &csi.ControllerGetCapabilitiesResponse{}, nil
}

func (d *driver) NodeGetInfo(context.Context, *csi.NodeGetInfoRequest) (*csi.NodeGetInfoResponse, error) {
	return &csi.NodeGetInfoResponse{NodeId: "machine-1", MaxVolumesPerNode: 7, AccessibleTopology: &csi.Topology{Segments: map[string]string{"example.com/zone": "one"}}}, nil
}

func (*driver) NodeGetCapabilities(context.Context, *csi.NodeGetCapabilitiesRequest) (*csi.NodeGetCapabilitiesResponse, error) {
	reply := &csi.NodeGetCapabilitiesResponse{}
	for _, kind := range []csi.NodeServiceCapability_RPC_Type{csi.NodeServiceCapability_RPC_STAGE_UNSTAGE_VOLUME, csi.NodeServiceCapability_RPC_EXPAND_VOLUME} {
		reply.Capabilities = append(reply.Capabilities, &csi.NodeServiceCapability{Type: &csi.NodeServiceCapability_Rpc{Rpc: &csi.NodeServiceCapability_RPC{Type: kind}}})
	}
	return reply, nil
}

func (d *driver) NodeStageVolume(ctx context.Context, r *csi.NodeStageVolumeRequest) (*csi.NodeStageVolumeResponse, error) {
	d.note("NodeStageVolume", r)
	d.wantInUse(ctx, r.VolumeId)
	return &csi.NodeStageVolumeResponse{}, d.mount(r.StagingTargetPath, "tmpfs", "tmpfs", 0)
}

func (d *driver) NodePublishVolume(_ context.Context, r *csi.NodePublishVolumeRequest) (*csi.NodePublishVolumeResponse, error) {
	d.note("NodePublishVolume", r)
	return &csi.NodePublishVolumeResponse{}, d.mount(r.TargetPath, r.StagingTargetPath, "", unix.MS_BIND)
}

func (d *driver) NodeExpandVolume(_ context.Context, r *csi.NodeExpandVolumeRequest) (*csi.NodeExpandVolumeResponse, error) {
	d.note("NodeExpandVolume", r)
	return &csi.NodeExpandVolumeResponse{}, nil
}

func (d *driver) NodeUnpublishVolume(_ context.Context, r *csi.NodeUnpublishVolumeRequest) (*csi.NodeUnpublishVolumeResponse, error) {
	return &csi.NodeUnpublishVolumeResponse{}, d.mount(r.TargetPath, "", "", 0)
}

func (d *driver) NodeUnstageVolume(ctx context.Context, r *csi.NodeUnstageVolumeRequest) (*csi.NodeUnstageVolumeResponse, error) {
	d.note("NodeUnstageVolume", r)
	d.wantInUse(ctx, r.VolumeId)
	if d.stuck.Load() {
		return nil, errors.New("it is stuck")
	}
	return &csi.NodeUnstageVolumeResponse{}, d.mount(r.StagingTargetPath, "", "", 0)
}
