//go:build vm

package agent_test

import (
	"fmt"
	"os/exec"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/testbed"
)

func TestARawLVMVolumeCannotLoseItsNumberWhilePublished(t *testing.T) {
	disk := testbed.NewDisk(t, 96*units.Mi)
	t.Cleanup(func() { testbed.Deactivate(t, disk) })
	n := newNode(t)
	check(t, n.SetPools(t.Context(), []v1alpha1.Pool{{ObjectMeta: metav1.ObjectMeta{Name: "p"}, Spec: v1alpha1.PoolSpec{
		Disks: &v1alpha1.DiskSelector{Paths: []string{disk.Link()}}, LVM: &v1alpha1.LVMPool{},
	}}}))
	for _, encrypted := range []bool{false, true} {
		v := must(n.Volumes.Create(t.Context(), placement.Demand{Name: fmt.Sprint("v-", encrypted), Pool: "p", Bytes: 20 * units.Mi, Encrypted: encrypted}))
		number, _ := blockdev.NumberAt(n.mountEncrypted(v))
		n.stop()
		if exec.Command("dmsetup", "remove", "--noudevsync", "-j", fmt.Sprint(number.Major), "-m", fmt.Sprint(number.Minor)).Run() == nil {
			t.Errorf("the number of volume %s was freed", v.Name)
		}
		n.start()
		n.unmount(v)
		check(t, n.Volumes.Delete(t.Context(), v.Name))
	}
}
