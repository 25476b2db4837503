//go:build vm

package vm

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"

	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/driver/csi"
	"berth.io/berth/internal/testbed/guest"
)

const publishCommand = "publish"

func rawTarget(pool string) string {
	return filepath.Join(kubeletDir, "plugins/kubernetes.io/csi/volumeDevices/publish", pool, "pod")
}

// publish runs in the guest, and publishes a raw volume of the pool as a kubelet would. Nothing opens it.
func publish(pool string) error {
	conn, err := socket.GRPC(csi.Socket(kubeletDir))
	if err != nil {
		return err
	}
	ctx, node, capability := context.Background(), spec.NewNodeClient(conn), &spec.VolumeCapability{
		AccessMode: &spec.VolumeCapability_AccessMode{Mode: spec.VolumeCapability_AccessMode_SINGLE_NODE_WRITER},
		AccessType: &spec.VolumeCapability_Block{Block: &spec.VolumeCapability_BlockVolume{}},
	}
	if err := os.MkdirAll(filepath.Dir(rawTarget(pool)), 0o700); err != nil {
		return err
	}
	_, err = spec.NewControllerClient(conn).CreateVolume(ctx, &spec.CreateVolumeRequest{
		Name: pool, Parameters: map[string]string{"pool": pool}, VolumeCapabilities: []*spec.VolumeCapability{capability},
		CapacityRange: &spec.CapacityRange{RequiredBytes: recordBytes},
	}, grpc.WaitForReady(true))
	if err == nil {
		_, err = node.NodeStageVolume(ctx, &spec.NodeStageVolumeRequest{VolumeId: pool, StagingTargetPath: "/run/staged", VolumeCapability: capability})
	}
	if err == nil {
		_, err = node.NodePublishVolume(ctx, &spec.NodePublishVolumeRequest{
			VolumeId: pool, StagingTargetPath: "/run/staged", TargetPath: rawTarget(pool), VolumeCapability: capability,
		})
	}
	return err
}

func TestAPulledDisksNumberGoesToNoOtherWhileAPodHasIt(t *testing.T) {
	m := newMachine(t)
	m.Must(t, "sh", "-c", `printf %s "$0" >"$1"`,
		"{apiVersion: berth.io/v1alpha1, kind: Pool, metadata: {name: raw}, spec: {disks: {serial: 'raw-*'}, whole: {}}}", poolsFile)
	pulled := m.plug(guest.SCSI, "raw-a")
	m.startAgent()
	m.await(func() error {
		_, err := m.Output(t.Context(), m.tests, publishCommand, "raw")
		return err
	})
	path := m.disks()[pulled.Serial].Path
	must(t, m.Unplug(pulled))
	m.await(func() error {
		_, err := m.Output(t.Context(), "test", "!", "-e", "/sys/block/"+filepath.Base(path))
		return err
	})
	next := m.plug(guest.SCSI, "other")
	m.await(func() error {
		if m.disks()[next.Serial].Path == "" {
			return fmt.Errorf("disk %s has not appeared", next.Serial)
		}
		return nil
	})
	if out, err := m.Output(t.Context(), "head", "-c", "1", rawTarget("raw")); err == nil || m.disks()[next.Serial].Path == path {
		t.Errorf("the pod's node, which was %s, leads to another disk: %q", path, out)
	}
	if guards := m.Must(t, "losetup", "--noheadings", "--output", "RO,BACK-FILE"); !strings.Contains(guards, path) {
		t.Errorf("no loop device guards %s:\n%s", path, guards)
	}
}
