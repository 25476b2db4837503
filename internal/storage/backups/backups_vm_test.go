//go:build root && vm

package backups_test

import (
	"testing"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/testbed"
)

func TestLogicalAndEncryptedVolumesReturn(t *testing.T) {
	lvm := func(name string, spec v1alpha1.LVMPool) v1alpha1.Pool {
		disk := testbed.NewDisk(t, 512*units.Mi)
		t.Cleanup(func() { testbed.Deactivate(t, disk) })
		return pool(name, v1alpha1.PoolSpec{Disks: &v1alpha1.DiskSelector{Paths: []string{disk.Path}}, LVM: &spec})
	}
	encrypted := func(d placement.Demand) placement.Demand { d.Encrypted = true; return d }
	n := newNode(t, t.TempDir(), map[string][]byte{}, lvm("thick", v1alpha1.LVMPool{}), lvm("thin", v1alpha1.LVMPool{Thin: &v1alpha1.ThinProvisioning{}}))
	n.snapshotPool = ""
	n.roundTrip(
		[2]placement.Demand{demand("thin", "thin", "ext4"), demand("thin-2", "thick", "ext4")},
		[2]placement.Demand{encrypted(demand("luks", "thick", "ext4")), encrypted(demand("luks-2", "thin", "ext4"))},
	)
}
