//go:build root

package storage_test

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"k8s.io/apimachinery/pkg/types"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/host/kubeletdir/checkpoint"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/grants"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/testbed"
)

// emptyPods puts an empty pods directory in place of the kubelet's, until undo.
func (n *node) emptyPods() (undo func()) {
	pods, away := n.podDir(""), filepath.Join(n.t.TempDir(), "pods")
	check(n.t, errors.Join(os.Rename(pods, away), os.Mkdir(pods, 0o700)))
	return func() { check(n.t, errors.Join(os.RemoveAll(pods), os.Rename(away, pods))) }
}

// dropStamps leaves the records as release 0.1.0 wrote them.
func (n *node) dropStamps() {
	l := must(ledger.Open(n.ledgerPath(), nil))
	check(n.t, l.Commit(func(state ledger.State) error {
		for _, record := range state.Disks {
			record.PodsStamp = durable.Stamp{}
			state.PutDisk(record)
		}
		return nil
	}))
	check(n.t, l.Close())
}

func (n *node) pluginDir() string { return filepath.Join(n.config.KubeletDir, "device-plugins") }

func grantOf(container string, d *testbed.Disk) checkpoint.Grant {
	return checkpoint.Grant{
		Pod: "pod", Container: container, Resource: "disk.berth.io/p", Response: &pluginapi.ContainerAllocateResponse{},
		Devices: checkpoint.DevicesPerNUMA{checkpoint.NoNUMANode: {ids(d)[0].Short()}},
	}
}

func TestAKubeletOnAnEmptyDirectoryCostsNoPodItsDisk(t *testing.T) {
	for name, end := range map[string]func(n *node, disk *testbed.Disk, undo func()){
		"the directory returns": func(n *node, disk *testbed.Disk, undo func()) {
			undo()
			n.await(disk, model.DiskHeld)
			n.end("pod")
		},
		"the pod binds again": func(n *node, disk *testbed.Disk, _ func()) {
			n.start("pod", disk)
			wantData(n.t, n.link())
			n.end("pod")
		},
		"an operator wipes it": func(n *node, disk *testbed.Disk, _ func()) {
			check(n.t, n.Disks.Wipes.Request(n.t.Context(), disk.Path, func(_, _ int64) {}))
		},
	} {
		for age, prepare := range map[string]func(*node){"stamped": func(*node) {}, "unstamped": (*node).dropStamps} {
			t.Run(name+"/"+age, func(t *testing.T) {
				n, disk := nodeWithDisk(t, v1alpha1.AfterUseWipe)
				n.start("pod", disk)
				scribble(t, n.link())
				n.close()
				prepare(n)
				undo := n.emptyPods()
				n.open()
				n.run()
				n.wantRefused("next", disk, model.ErrInUse)
				if d, findings := n.disk(disk), n.findings(); d.State != model.DiskSetAside || len(findings) != 1 {
					t.Errorf("the disk is %+v, and check finds %v", d, findings)
				}
				wantData(t, disk.Path)
				n.close()
				n.open()
				end(n, disk, func() { undo(); n.close(); n.open() })
				n.run()
				n.await(disk, model.DiskPooled)
				wantZeros(t, disk.Path)
			})
		}
	}
}

func TestAPodInACopyOfTheKubeletsDirectoryReleasesItsDisk(t *testing.T) {
	n, disk := nodeWithDisk(t, v1alpha1.AfterUseWipe)
	n.start("pod", disk)
	n.close()
	n.emptyPods()
	check(t, os.Mkdir(n.podDir("pod"), 0o700))
	n.open()
	n.end("pod")
	n.run()
	n.await(disk, model.DiskPooled)
}

func nodeForClaims(t *testing.T, disks ...*testbed.Disk) *node {
	p := wholePool("p", v1alpha1.AfterUseWipe, disks...)
	p.Spec.Whole.Via = []v1alpha1.Door{v1alpha1.DoorDRA}
	return newNode(t, p)
}

func (n *node) grantClaim(lasting bool, d *testbed.Disk) error {
	check(n.t, os.MkdirAll(n.podDir("pod"), 0o700))
	return n.Claims.Grant(n.t.Context(), grants.ResourceClaim{
		UID: "claim", Namespace: "default", Name: "c", Pods: []types.UID{"pod"}, Lasting: lasting, Disks: map[model.DiskID]string{ids(d)[0]: ""},
	})
}

func TestAnEmptyDirectoryDoesNotEndTheWaitForAClaimsPod(t *testing.T) {
	disk := testbed.NewDisk(t, diskBytes)
	n := nodeForClaims(t, disk)
	testbed.Eventually(t, func() error { return n.grantClaim(false, disk) })
	scribble(t, disk.Path)
	check(t, n.Claims.Vacate(t.Context(), "claim"))
	undo := n.emptyPods()
	n.run()
	n.await(disk, model.DiskSetAside)
	wantData(t, disk.Path)
	undo()
	n.end("pod")
	n.await(disk, model.DiskPooled)
}

func TestTheCheckpointOfAKubeletOutsideTheRootFollowsIt(t *testing.T) {
	n, disk := nodeWithDisk(t, v1alpha1.AfterUseWipe)
	n.start("pod", disk)
	scribble(t, n.link())
	grant := grantOf("c", disk)
	grant.Response.Devices = []*pluginapi.DeviceSpec{{HostPath: n.link()}}
	check(t, checkpoint.Write(n.pluginDir(), []checkpoint.Grant{grant}))
	n.close()
	check(t, os.Rename(n.config.Root, n.config.Root+"2"))
	n.config.Root += "2"
	n.open()
	wantData(t, must(checkpoint.Read(n.pluginDir()))[0].Response.GetDevices()[0].GetHostPath())
}

func TestAPodGetsNoOtherDiskInPlaceOfOneThatTheKubeletForgot(t *testing.T) {
	own, other := testbed.NewDisk(t, diskBytes), testbed.NewDisk(t, diskBytes)
	n := newNode(t, wholePool("p", v1alpha1.AfterUseWipe, own, other))
	n.start("pod", own)
	check(t, checkpoint.Write(n.pluginDir(), []checkpoint.Grant{grantOf("first", other)}))
	n.wantRefused("pod", other, model.ErrUnavailable)

	check(t, checkpoint.Write(n.pluginDir(), []checkpoint.Grant{grantOf("first", own), grantOf("second", other)}))
	n.start("pod", other)
}

func TestALastingClaimGetsNoOtherDiskInPlaceOfItsOwn(t *testing.T) {
	own, other := testbed.NewDisk(t, diskBytes), testbed.NewDisk(t, diskBytes)
	n := nodeForClaims(t, own, other)
	testbed.Eventually(t, func() error { return n.grantClaim(true, own) })
	scribble(t, own.Path)
	check(t, n.Claims.Vacate(t.Context(), "claim"))
	wantError(t, n.grantClaim(true, other), model.ErrUnavailable)
	check(t, n.grantClaim(true, own))
	wantData(t, own.Path)
}
