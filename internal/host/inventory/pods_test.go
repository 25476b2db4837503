//go:build root

package inventory_test

import (
	"os"
	"path/filepath"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/testbed"
)

func TestAKubeletsLoopDeviceIsKnownByTheDeviceBeneathIt(t *testing.T) {
	volume, inv := testbed.NewDisk(t, 8*mib), inventory.New(inventory.Options{})
	path := filepath.Join(t.TempDir(), "plugins/kubernetes.io/csi/volumeDevices/pv/dev/pod")
	must(t, os.MkdirAll(filepath.Dir(path), 0o700))
	must(t, os.WriteFile(path, nil, 0o600))
	must(t, unix.Mount(volume.Path, path, "", unix.MS_BIND, ""))
	loop := testbed.AttachLoop(t, path, 0)
	defer testbed.Command(t, "losetup", "--detach", loop)
	wantStacked := func(when string) {
		t.Helper()
		above, beneath := lookup(t, inv, loop), lookup(t, inv, volume.Path)
		if !slices.Contains(above.Beneath, beneath.ID) || !slices.Contains(beneath.Holders, above.Name) {
			t.Errorf("%s it rests on %v, and the volume is held by %v", when, above.Beneath, beneath.Holders)
		}
		if verdict := inv.Probe(t.Context(), above); verdict.State == inventory.Free {
			t.Errorf("%s it is free", when)
		}
	}
	wantStacked("while its node is bound")
	must(t, unix.Unmount(path, unix.MNT_DETACH))
	wantStacked("once its path leads nowhere")
}
