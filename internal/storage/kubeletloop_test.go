//go:build root

package storage_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/volumes"
	"berth.io/berth/internal/testbed"
)

func TestATenantsVolumeGroupIsNotFoundThroughAKubeletsLoopDevice(t *testing.T) {
	files := filePool("files", filepath.Join(t.TempDir(), "pool"), "1Gi")
	n := newNode(t, files)
	must(n.Volumes.Create(t.Context(), placement.Demand{Name: "raw", Pool: "files", Bytes: 32 * units.Mi}))
	lease := must(n.Volumes.Lock(t.Context(), "raw"))
	defer lease.Unlock()
	check(t, lease.Stage(t.Context(), volumes.Staging{}))
	defer func() { check(t, lease.Detach(t.Context())) }()

	// One raw volume is berth's, and the other another driver's.
	for device, want := range map[string]model.DiskState{must(lease.Device()).Path: model.DiskHeld, testbed.NewDisk(t, 32*units.Mi).Path: model.DiskForeign} {
		testbed.Command(t, "lvm", "vgcreate", "--driverloaded", "n", "--devices", device, "--config", "backup/backup=0 backup/archive=0", "data", device)
		path := filepath.Join(t.TempDir(), "plugins/kubernetes.io/csi/volumeDevices/pv/dev/pod")
		check(t, os.MkdirAll(filepath.Dir(path), 0o700))
		check(t, os.WriteFile(path, nil, 0o600))
		check(t, unix.Mount(device, path, "", unix.MS_BIND, ""))
		loop := testbed.AttachLoop(t, path, 0)

		pool := lvmPool("volumeGroup: data")
		view := must(n.View().Preview(t.Context(), append(n.Pools()[:1:1], pool)))
		if capacity, _ := view.Capacity().Pool("p"); !strings.Contains(capacity.Problem, "no disk of this node") {
			t.Errorf("the Pool has found the tenant's group on %s: %+v", device, capacity)
		}
		if d := must(view.Disks(t.Context(), loop))[0]; d.State != want {
			t.Errorf("the kubelet's loop device is %s (%s), want %s", d.State, d.Reason, want)
		}
		testbed.Command(t, "losetup", "--detach", loop)
		check(t, unix.Unmount(path, unix.MNT_DETACH))
		check(t, os.WriteFile(device, make([]byte, units.Mi), 0o600))
	}
}
