//go:build vm

package agent_test

import (
	"bytes"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/testbed"
)

const key = "--correct horse\nbattery"

func (n *node) unlock(v model.Volume, passphrase string) error {
	_, err := n.NodeStageVolume(n.t.Context(), &spec.NodeStageVolumeRequest{
		VolumeId: v.Name, StagingTargetPath: n.staging(v), VolumeCapability: capability(v.FSType), Secrets: map[string]string{"passphrase": passphrase},
	})
	return err
}

func (n *node) mountEncrypted(v model.Volume) string {
	n.t.Helper()
	check(n.t, n.unlock(v, key))
	check(n.t, n.publish(v, false))
	return dataPath(v, n.target(v))
}

func wantPrefix(t *testing.T, path, want string) {
	t.Helper()
	if !bytes.HasPrefix(must(os.ReadFile(path)), []byte(want)) {
		t.Errorf("%s does not start with %q", path, want)
	}
}

func TestAnEncryptedVolumeOpensOnlyWithItsKey(t *testing.T) {
	for _, kind := range []string{"file", "raw", "whole"} {
		t.Run(kind, func(t *testing.T) {
			disk, log := testbed.NewDisk(t, 32*units.Mi), filepath.Join(t.TempDir(), "log")
			n := newNode(t)
			n.config.Log = slog.New(slog.NewTextHandler(must(os.Create(log)), &slog.HandlerOptions{Level: slog.LevelDebug}))
			n.restart()
			demand, beneath := placement.Demand{Name: "v", Pool: "p", FSType: placement.Ext4, Encrypted: true}, filepath.Join(n.poolDir(), "v.img")
			switch n.filePool("1Gi"); kind {
			case "raw":
				demand.FSType = ""
			case "whole":
				n.wholePool(disk)
				beneath = disk.Path
			}
			v := must(n.Volumes.Create(t.Context(), demand))
			wantRefusal(t, n.stage(v), codes.InvalidArgument, "passphrase")
			check(t, os.WriteFile(n.mountEncrypted(v), []byte("precious"), 0o600))
			n.unmount(v)

			before := must(os.ReadFile(beneath))
			wantRefusal(t, n.unlock(v, "--correct horse"), codes.InvalidArgument, "not the one that it was encrypted with")
			if !bytes.Equal(before, must(os.ReadFile(beneath))) || bytes.Contains(before, []byte("precious")) {
				t.Error("a wrong key changed the volume, or its data is in the clear")
			}
			n.stop()
			check(t, os.Remove(filepath.Join(n.config.Root, "storage", "ledger.db")))
			n.start()
			wantCode(t, n.unlock(v, "another"), codes.InvalidArgument)
			wantPrefix(t, n.mountEncrypted(v), "precious")
			n.unmount(v)
			if mappings := testbed.Command(t, "dmsetup", "ls"); strings.Contains(mappings, "berth") || strings.Contains(string(must(os.ReadFile(log))), "horse") {
				t.Errorf("the key is in the log, or in the kernel:\n%s", mappings)
			}
		})
	}
}

func TestAnEncryptedVolumeGrowsOnlineAndItsCloneMountsBesideIt(t *testing.T) {
	for _, fsType := range []string{placement.Ext4, placement.Btrfs} {
		t.Run(fsType, func(t *testing.T) {
			n := newNode(t)
			n.filePool("1Gi")
			demand := placement.Demand{Name: "v", Pool: "p", FSType: fsType, Encrypted: true}
			v := must(n.Volumes.Create(t.Context(), demand))
			check(t, os.WriteFile(n.mountEncrypted(v), []byte("precious"), 0o600))
			before := totalBytes(n.target(v))
			demand.Name, demand.Source, demand.Bytes = "clone", v.Name, v.SizeBytes+32*units.Mi
			check(t, n.expand(v, demand.Bytes, 0))
			if after := totalBytes(n.target(v)); after < before+28*units.Mi {
				t.Errorf("32Mi more took it from %d to %d bytes", before, after)
			}
			clone := must(n.Volumes.Create(t.Context(), demand))
			wantPrefix(t, n.mountEncrypted(clone), "precious")
			n.unmount(clone)
			n.unmount(v)
		})
	}
}

func TestExt4GrowsOnlineWhereRootHasItsFullPowers(t *testing.T) {
	if !filesystem.GrowsOnline(placement.Ext4) {
		t.Fatal("TestAMountedFilesystemGrowsAndKeepsItsData would grow ext4 offline here too")
	}
}

func TestIOLimitsHoldPodsBackAndEndWithTheMount(t *testing.T) {
	const pods = "/sys/fs/cgroup/kubepods"
	n := newNode(t)
	n.filePool("1Gi")
	v := must(n.Volumes.Create(t.Context(), placement.Demand{
		Name: "v", Pool: "p", FSType: placement.Ext4, Limits: placement.IOLimits{WriteIOPS: 2, ReadBytesPerSecond: units.Mi},
	}))
	file := dataPath(v, n.mount(v))
	n.wantHealth(v, "DEGRADED LimitsNotEnforced")

	// This is the kubelet's part, and the guest is thrown away.
	check(t, os.WriteFile("/sys/fs/cgroup/cgroup.subtree_control", []byte("+io"), 0))
	check(t, os.MkdirAll(pods+"/pod", 0o755))
	defer func() { check(t, errors.Join(os.Remove(pods+"/pod"), os.Remove(pods))) }()
	want := fmt.Sprintf("%s rbps=1048576 wbps=max riops=max wiops=2\n", must(filesystem.At(n.target(v))).Device)
	testbed.Eventually(t, func() error {
		if got := string(must(os.ReadFile(pods + "/io.max"))); got != want {
			return fmt.Errorf("io.max is %q, want %q", got, want)
		}
		return nil
	})
	n.wantHealth(v, "")

	group := must(os.Open(pods + "/pod"))
	defer group.Close()
	writer := exec.Command("dd", "if=/dev/zero", "of="+file, "bs=4096", "count=12", "oflag=direct")
	writer.SysProcAttr = &syscall.SysProcAttr{UseCgroupFD: true, CgroupFD: int(group.Fd())}
	began := time.Now()
	check(t, writer.Run())
	// A busy machine can only make it slower.
	if took := time.Since(began); took < 4*time.Second {
		t.Errorf("12 writes at 2 a second took %v", took)
	}
	n.unmount(v)
	if left := must(os.ReadFile(pods + "/io.max")); len(left) > 0 {
		t.Errorf("the next volume on that device would get %q", left)
	}
}
