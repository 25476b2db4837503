//go:build root

package agent_test

import (
	"context"
	"fmt"
	"net"
	"path/filepath"
	"testing"

	"github.com/kubernetes-csi/csi-test/v5/pkg/sanity"
	"github.com/onsi/ginkgo/v2"
	"github.com/onsi/gomega"
	"google.golang.org/grpc"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/driver/csi"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/guest/wire"
)

func TestCSISanityPassesOnEveryPool(t *testing.T) {
	const size = 16 * units.Mi
	dir, disks := testbed.DriveDir(t), []*testbed.Disk{testbed.NewDrive(t, size), testbed.NewDrive(t, size), testbed.NewDrive(t, size)}
	nodes := map[string]*node{"file": newNode(t), "whole": newNode(t)}
	check(t, nodes["file"].SetPools(t.Context(), []v1alpha1.Pool{filePool(dir, "1Gi")}))
	nodes["whole"].wholePool(disks...)
	settle := func() { nodes["whole"].awaitFree(len(disks)) }
	if wire.InGuest() {
		nodes["thick"], nodes["thin"] = lvmNode(t, v1alpha1.LVMPool{}), lvmNode(t, v1alpha1.LVMPool{Thin: &v1alpha1.ThinProvisioning{}})
	}

	for name, n := range nodes {
		for _, access := range []string{"mount", "block"} {
			// An LVM pool takes minutes under emulation. The run on loop devices has these two.
			if testbed.HasDrives() && (name+" "+access == "thick block" || name+" "+access == "thin mount") {
				continue
			}
			config := sanity.NewTestConfig()
			config.Address = "passthrough:///localhost"
			config.DialOptions = append(config.DialOptions, grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
				return socket.Dial(ctx, csi.Socket(n.config.KubeletDir))
			}))
			config.TargetPath, config.StagingPath = filepath.Join(n.dir, "target"), filepath.Join(n.dir, "staging")
			config.TestVolumeSize, config.TestVolumeAccessType, config.IdempotentCount = size, access, 2
			config.TestVolumeExpandSize = 2 * size
			config.TestVolumeParameters = map[string]string{"pool": "p"}
			ginkgo.Describe(name+" "+access, func() {
				ginkgo.BeforeEach(settle)
				t.Cleanup(sanity.GinkgoTest(&config).Finalize)
			})
		}
	}
	gomega.RegisterFailHandler(ginkgo.Fail)
	suite, reporter := ginkgo.GinkgoConfiguration()
	suite.RandomSeed, suite.FailFast, reporter.NoColor = 1, true, true
	// One driver offers them, and a whole disk can be neither copied nor grown.
	suite.SkipStrings = []string{`^(csi-sanity )?whole .*([sS]napshot|existing source volume|ExpandVolume.* should work)`}
	ginkgo.RunSpecs(t, "csi-sanity", suite, reporter)
	settle()
}

// lvmNode's one Pool is an lvm pool, which needs the guest's device-mapper.
func lvmNode(t *testing.T, spec v1alpha1.LVMPool) *node {
	disk := testbed.NewDrive(t, 256*units.Mi)
	t.Cleanup(func() { testbed.Deactivate(t, disk) })
	n := newNode(t)
	pool := v1alpha1.Pool{Spec: v1alpha1.PoolSpec{Disks: &v1alpha1.DiskSelector{Paths: []string{disk.Link()}}, LVM: &spec}}
	pool.Name = "p"
	check(t, n.SetPools(t.Context(), []v1alpha1.Pool{pool}))
	// The first raw volume waits until the disk has been read in full.
	testbed.Eventually(t, func() error {
		_, err := n.Volumes.Create(t.Context(), placement.Demand{Name: "first", Pool: "p", Bytes: units.Mi})
		return err
	})
	check(t, n.Volumes.Delete(t.Context(), "first"))
	return n
}

// awaitFree waits for the wipes that deleting whole volumes has started.
func (n *node) awaitFree(disks int) {
	testbed.Eventually(n.t, func() error {
		if capacity, _ := n.Capacity().Pool("p"); len(capacity.Disks) != disks {
			return fmt.Errorf("the space is %+v, want %d free disks", capacity, disks)
		}
		return nil
	})
}
