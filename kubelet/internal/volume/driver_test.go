//go:build root

package volume_test

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"sync"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/kubelet/internal/mounts"
	"berth.io/berth/kubelet/internal/registry"
)

const driverName = "csi.test"

// driver is a CSI node service whose volume handles are loop devices.
type driver struct {
	csi.UnimplementedNodeServer
	plugin       registry.Plugin
	capabilities []csi.NodeServiceCapability_RPC_Type

	mu        sync.Mutex
	calls     []string
	published *csi.NodePublishVolumeRequest
	// lies names a call that reports success and does nothing.
	lies string
	// hangs is a handle whose publishing takes effect, signals hung, and never returns.
	hangs string
	hung  chan struct{}
	// expansion is what NodeExpandVolume answers.
	expansion error
}

const stages = csi.NodeServiceCapability_RPC_STAGE_UNSTAGE_VOLUME

func (n *node) serve(capabilities ...csi.NodeServiceCapability_RPC_Type) *driver {
	path := filepath.Join(n.t.TempDir(), "csi.sock")
	d := &driver{capabilities: capabilities, hung: make(chan struct{})}
	d.plugin = registry.Plugin{Name: driverName, Socket: path, Endpoint: path, Versions: []string{"1.0.0"}}
	listener, err := socket.Listen(path)
	must(n.t, err)
	server := grpc.NewServer()
	csi.RegisterNodeServer(server, d)
	go func() { _ = server.Serve(listener) }()
	n.t.Cleanup(server.Stop)
	n.register(d)
	return d
}

func (n *node) register(d *driver) { must(n.t, n.drivers.Register(n.t.Context(), d.plugin)) }

// bind makes a claim, bound to a new disk.
func (n *node) bind(name string, mode corev1.PersistentVolumeMode, access corev1.PersistentVolumeAccessMode) *corev1.PersistentVolume {
	disk := testbed.NewDisk(n.t, 8<<20)
	if mode == corev1.PersistentVolumeFilesystem {
		testbed.Command(n.t, "mkfs.ext4", "-q", disk.Path)
	}
	return n.bindTo(name, mode, access, corev1.PersistentVolumeSource{CSI: &corev1.CSIPersistentVolumeSource{Driver: driverName, VolumeHandle: disk.Path, FSType: "ext4"}})
}

func (n *node) bindTo(name string, mode corev1.PersistentVolumeMode, access corev1.PersistentVolumeAccessMode, source corev1.PersistentVolumeSource) *corev1.PersistentVolume {
	pv := &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: "pv-" + name}}
	pv.Spec.PersistentVolumeSource = source
	pv.Spec.VolumeMode, pv.Spec.AccessModes = &mode, []corev1.PersistentVolumeAccessMode{access}
	pv.Spec.ClaimRef = &corev1.ObjectReference{Namespace: "default", Name: name}
	claim := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Name: name}}
	claim.Spec.VolumeName, claim.Status.Phase = pv.Name, corev1.ClaimBound
	n.claims[name], n.volumes[pv.Name] = claim, pv
	return pv
}

// history returns the calls since it was last asked.
func (d *driver) history() string {
	d.mu.Lock()
	defer d.mu.Unlock()
	calls := strings.Join(d.calls, " ")
	d.calls = nil
	return calls
}

// ensure notes the call, and acts unless path is already mounted or not, as wanted.
func (d *driver) ensure(call, path string, want bool, act func() error) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.calls = append(d.calls, call)
	if mounted, err := mounts.IsMounted(path); err != nil || mounted == want || d.lies == call {
		return err
	}
	return act()
}

func (d *driver) NodeGetCapabilities(context.Context, *csi.NodeGetCapabilitiesRequest) (*csi.NodeGetCapabilitiesResponse, error) {
	reply := &csi.NodeGetCapabilitiesResponse{}
	for _, kind := range d.capabilities {
		rpc := &csi.NodeServiceCapability_Rpc{Rpc: &csi.NodeServiceCapability_RPC{Type: kind}}
		reply.Capabilities = append(reply.Capabilities, &csi.NodeServiceCapability{Type: rpc})
	}
	return reply, nil
}

func (d *driver) NodeStageVolume(_ context.Context, r *csi.NodeStageVolumeRequest) (*csi.NodeStageVolumeResponse, error) {
	return &csi.NodeStageVolumeResponse{}, d.ensure("stage", r.StagingTargetPath, true, func() error {
		if r.VolumeCapability.GetBlock() != nil {
			return nil
		}
		return unix.Mount(r.VolumeId, r.StagingTargetPath, "ext4", 0, "")
	})
}

func (d *driver) NodePublishVolume(ctx context.Context, r *csi.NodePublishVolumeRequest) (*csi.NodePublishVolumeResponse, error) {
	hang := false
	err := d.ensure("publish", r.TargetPath, true, func() error {
		d.published, hang = r, r.VolumeId == d.hangs
		if r.VolumeCapability.GetBlock() != nil {
			return errors.Join(os.WriteFile(r.TargetPath, nil, 0o600), unix.Mount(r.VolumeId, r.TargetPath, "", unix.MS_BIND, ""))
		}
		err := os.MkdirAll(r.TargetPath, 0o750)
		if r.StagingTargetPath == "" {
			return errors.Join(err, unix.Mount(r.VolumeId, r.TargetPath, "ext4", 0, ""))
		}
		err = errors.Join(err, unix.Mount(r.StagingTargetPath, r.TargetPath, "", unix.MS_BIND, ""))
		if r.Readonly {
			err = errors.Join(err, unix.Mount("", r.TargetPath, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_RDONLY, ""))
		}
		return err
	})
	if hang {
		close(d.hung)
		<-ctx.Done()
	}
	return &csi.NodePublishVolumeResponse{}, err
}

func (d *driver) NodeUnpublishVolume(_ context.Context, r *csi.NodeUnpublishVolumeRequest) (*csi.NodeUnpublishVolumeResponse, error) {
	return &csi.NodeUnpublishVolumeResponse{}, d.ensure("unpublish", r.TargetPath, false, func() error { return unix.Unmount(r.TargetPath, 0) })
}

func (d *driver) NodeUnstageVolume(_ context.Context, r *csi.NodeUnstageVolumeRequest) (*csi.NodeUnstageVolumeResponse, error) {
	return &csi.NodeUnstageVolumeResponse{}, d.ensure("unstage", r.StagingTargetPath, false, func() error { return unix.Unmount(r.StagingTargetPath, 0) })
}

func (d *driver) NodeExpandVolume(context.Context, *csi.NodeExpandVolumeRequest) (*csi.NodeExpandVolumeResponse, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.calls = append(d.calls, "expand")
	return &csi.NodeExpandVolumeResponse{}, d.expansion
}
