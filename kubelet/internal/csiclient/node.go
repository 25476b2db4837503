package csiclient

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/kubelet/internal/registry"
)

// callTimeout is upstream kubelet's. A call that passes it may still take effect.
const callTimeout = 2 * time.Minute

// Driver is one registered driver's node service. Every call may be repeated.
type Driver struct {
	plugin       registry.Plugin
	conn         *grpc.ClientConn
	node         csi.NodeClient
	capabilities []csi.NodeServiceCapability_RPC_Type
	alias        Alias
}

// Volume is a volume, and how it is to be used.
type Volume struct {
	Handle     string
	Block      bool
	FSType     string
	MountFlags []string
	AccessMode corev1.PersistentVolumeAccessMode
	// Group is the pod's fsGroup. Only a driver that SetsGroup is told.
	Group *int64
	// Context is the PersistentVolume's attributes.
	Context map[string]string
	// PublishContext is what the driver's controller said as it attached the volume.
	PublishContext map[string]string
	Secrets        map[string]string
	// StagingPath is empty unless the driver Stages.
	StagingPath string
}

// Stages reports whether a volume must be staged before it is published.
func (d *Driver) Stages() bool {
	return slices.Contains(d.capabilities, csi.NodeServiceCapability_RPC_STAGE_UNSTAGE_VOLUME)
}

// SetsGroup reports whether the driver applies fsGroup itself.
func (d *Driver) SetsGroup() bool {
	return slices.Contains(d.capabilities, csi.NodeServiceCapability_RPC_VOLUME_MOUNT_GROUP)
}

// Stage readies the volume at its staging path, which must exist.
func (d *Driver) Stage(ctx context.Context, v Volume) error {
	return call(ctx, d, "NodeStageVolume", d.node.NodeStageVolume, &csi.NodeStageVolumeRequest{
		VolumeId:          v.Handle,
		StagingTargetPath: d.path(v.StagingPath),
		VolumeCapability:  d.capability(v),
		Secrets:           v.Secrets,
		VolumeContext:     v.Context,
		PublishContext:    v.PublishContext,
	})
}

// Publish makes the volume appear at target, whose parent must exist.
func (d *Driver) Publish(ctx context.Context, v Volume, target string, readOnly bool) error {
	return call(ctx, d, "NodePublishVolume", d.node.NodePublishVolume, &csi.NodePublishVolumeRequest{
		VolumeId:          v.Handle,
		StagingTargetPath: d.path(v.StagingPath),
		TargetPath:        d.path(target),
		VolumeCapability:  d.capability(v),
		Readonly:          readOnly,
		Secrets:           v.Secrets,
		VolumeContext:     v.Context,
		PublishContext:    v.PublishContext,
	})
}

// Unpublish undoes Publish.
func (d *Driver) Unpublish(ctx context.Context, handle, target string) error {
	return call(ctx, d, "NodeUnpublishVolume", d.node.NodeUnpublishVolume, &csi.NodeUnpublishVolumeRequest{VolumeId: handle, TargetPath: d.path(target)})
}

// Unstage undoes Stage.
func (d *Driver) Unstage(ctx context.Context, handle, stagingPath string) error {
	return call(ctx, d, "NodeUnstageVolume", d.node.NodeUnstageVolume, &csi.NodeUnstageVolumeRequest{VolumeId: handle, StagingTargetPath: d.path(stagingPath)})
}

// ErrNoExpansion means that a driver lacks the capability EXPAND_VOLUME.
var ErrNoExpansion = errors.New("it does not expand volumes on nodes")

// Expand grows the volume that is published at target to that many bytes.
func (d *Driver) Expand(ctx context.Context, v Volume, target string, bytes int64) error {
	if !slices.Contains(d.capabilities, csi.NodeServiceCapability_RPC_EXPAND_VOLUME) {
		return d.failed("NodeExpandVolume", ErrNoExpansion)
	}
	return call(ctx, d, "NodeExpandVolume", d.node.NodeExpandVolume, &csi.NodeExpandVolumeRequest{
		VolumeId:          v.Handle,
		VolumePath:        d.path(target),
		StagingTargetPath: d.path(v.StagingPath),
		CapacityRange:     &csi.CapacityRange{RequiredBytes: bytes},
		VolumeCapability:  d.capability(v),
		Secrets:           v.Secrets,
	})
}

// UniqueName is a volume's name in a Node's status.
func UniqueName(driver, handle string) corev1.UniqueVolumeName {
	return corev1.UniqueVolumeName("kubernetes.io/csi/" + driver + "^" + handle)
}

// Alias is the name by which drivers in containers know a directory, if that is a link to it.
type Alias struct{ Dir, Name string }

// path returns a path as the driver knows it. berth's own is given the kubelet's directory without links.
func (d *Driver) path(path string) string {
	if rest, inside := strings.CutPrefix(path, d.alias.Dir+"/"); inside && d.alias.Name != "" && d.plugin.Name != v1alpha1.CSIDriverName {
		return d.alias.Name + "/" + rest
	}
	return path
}

// call makes one call whose reply is not needed.
func call[Request, Reply any](ctx context.Context, d *Driver, name string, method func(context.Context, Request, ...grpc.CallOption) (Reply, error), request Request) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	_, err := method(ctx, request)
	return d.failed(name, err)
}

func (d *Driver) failed(call string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("CSI driver %s: %s: %w", d.plugin.Name, call, err)
}

func (d *Driver) capability(v Volume) *csi.VolumeCapability {
	capability := &csi.VolumeCapability{AccessMode: &csi.VolumeCapability_AccessMode{Mode: d.accessMode(v.AccessMode)}}
	if v.Block {
		capability.AccessType = &csi.VolumeCapability_Block{Block: &csi.VolumeCapability_BlockVolume{}}
		return capability
	}
	mount := &csi.VolumeCapability_MountVolume{FsType: v.FSType, MountFlags: v.MountFlags}
	if v.Group != nil && d.SetsGroup() {
		mount.VolumeMountGroup = strconv.FormatInt(*v.Group, 10)
	}
	capability.AccessType = &csi.VolumeCapability_Mount{Mount: mount}
	return capability
}

func (d *Driver) accessMode(mode corev1.PersistentVolumeAccessMode) csi.VolumeCapability_AccessMode_Mode {
	switch {
	case mode == corev1.ReadOnlyMany:
		return csi.VolumeCapability_AccessMode_MULTI_NODE_READER_ONLY
	case mode == corev1.ReadWriteMany:
		return csi.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER
	case !slices.Contains(d.capabilities, csi.NodeServiceCapability_RPC_SINGLE_NODE_MULTI_WRITER):
		return csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER
	case mode == corev1.ReadWriteOncePod:
		return csi.VolumeCapability_AccessMode_SINGLE_NODE_SINGLE_WRITER
	default:
		return csi.VolumeCapability_AccessMode_SINGLE_NODE_MULTI_WRITER
	}
}
