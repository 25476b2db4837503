//go:build root

package storage_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/host/kubeletdir/checkpoint"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/grants"
	"berth.io/berth/internal/testbed"
)

func nodeWithDisk(t *testing.T, afterUse v1alpha1.AfterUse) (*node, *testbed.Disk) {
	disk := testbed.NewDisk(t, diskBytes)
	return newNode(t, wholePool("p", afterUse, disk)), disk
}

func (n *node) link() string { return n.View().Offers(plugin)[0].Link }

func TestTheNextTenantReadsZeros(t *testing.T) {
	n, disk := nodeWithDisk(t, v1alpha1.AfterUseWipe)
	n.start("first", disk)
	scribble(t, n.link())
	n.end("first")
	n.start("second", disk)
	wantZeros(t, n.link())

	link := n.link()
	scribble(t, link)
	n.run()
	n.end("second")
	n.await(disk, model.DiskPooled)
	wantZeros(t, disk.Path)
	if _, err := os.Lstat(link); err == nil {
		t.Error("a released disk still has its link")
	}
}

func TestKeptDataGoesToTheNextPodAndToNoClaim(t *testing.T) {
	n, disk := nodeWithDisk(t, v1alpha1.AfterUseKeep)
	n.run()
	n.start("first", disk)
	scribble(t, n.link())
	n.end("first")
	n.await(disk, model.DiskKept)
	_, err := n.Volumes.Create(t.Context(), demand("v"))
	wantMisfit(t, err)
	n.start("second", disk)
	wantData(t, n.link())
	n.end("second")
	n.await(disk, model.DiskKept)

	n.setPools(wholePool("p", v1alpha1.AfterUseWipe, disk))
	wantData(t, disk.Path)
	n.start("third", disk)
	wantZeros(t, n.link())
}

func TestAChangeToKeepOutlastsItsPool(t *testing.T) {
	n, disk := nodeWithDisk(t, v1alpha1.AfterUseWipe)
	n.run()
	n.start("pod", disk)
	scribble(t, n.link())
	n.setPools(wholePool("p", v1alpha1.AfterUseKeep, disk))
	n.setPools()
	n.end("pod")
	n.await(disk, model.DiskKept)
	wantData(t, disk.Path)
}

func TestKeptDataGoesToNoResourceClaimOnceThePoolSaysWipe(t *testing.T) {
	n, disk := nodeWithDisk(t, v1alpha1.AfterUseKeep)
	n.run()
	n.start("first", disk)
	scribble(t, n.link())
	n.end("first")
	n.await(disk, model.DiskKept)

	p := wholePool("p", v1alpha1.AfterUseWipe, disk)
	p.Spec.Whole.Via = []v1alpha1.Door{v1alpha1.DoorDRA}
	n.setPools(p)
	claim := grants.ResourceClaim{UID: "second", Disks: map[model.DiskID]string{ids(disk)[0]: ""}}
	wantError(t, n.Claims.Grant(t.Context(), claim), model.ErrWiping)
	testbed.Eventually(t, func() error { return n.Claims.Grant(t.Context(), claim) })
	wantZeros(t, disk.Path)
}

func TestADeadDiskIsNoFindingOnceItsVolumeIsDeletedAndIsWipedIfItReturns(t *testing.T) {
	n, disk := nodeWithDisk(t, v1alpha1.AfterUseWipe)
	must(n.Volumes.Create(t.Context(), demand("v")))
	n.close()
	disk.Detach(t)
	testbed.AssertNoLeaks(t, filepath.Dir(disk.File))
	n.open()
	if findings := n.findings(); len(findings) != 1 {
		t.Errorf("while it has a volume, check finds %v", findings)
	}
	check(t, n.Volumes.Delete(t.Context(), "v"))
	n.wantSound()

	disk.Attach(t)
	n.run()
	n.await(disk, model.DiskPooled)
	wantZeros(t, disk.Path)
}

func TestAPodKeepsItsDiskThroughRestartsRenamesAndALostLedger(t *testing.T) {
	n, disk := nodeWithDisk(t, v1alpha1.AfterUseWipe)
	n.start("pod", disk)
	link := n.link()
	scribble(t, link)
	n.start("pod", disk)
	wantData(t, link)

	n.close()
	disk.Detach(t)
	testbed.AssertNoLeaks(t, filepath.Dir(disk.File))
	testbed.NewDisk(t, diskBytes) // It is likely to get the old name.
	check(t, os.Remove(n.ledgerPath()))
	n.open()
	n.run()
	if _, err := os.Lstat(link); err == nil || n.link() != link || n.disk(disk).State != model.DiskMissing {
		t.Errorf("while the disk is away its link gives %v, and it is %+v", err, n.disk(disk))
	}
	n.wantRefused("pod", disk, model.ErrMissing)

	disk.Attach(t)
	check(t, n.Pods.Bind(t.Context(), "pod", "p", ids(disk)))
	wantData(t, link)
}

func TestADiskIsNeitherWipedNorGrantedWhileItsLastPodLingers(t *testing.T) {
	n, disk := nodeWithDisk(t, v1alpha1.AfterUseWipe)
	n.run()
	n.start("first", disk)
	scribble(t, n.link())
	writer := must(os.OpenFile(n.link(), os.O_WRONLY, 0))

	check(t, n.Pods.Reserve(t.Context(), plugin, "p", ids(disk)))
	n.wantRefused("second", disk, model.ErrInUse)
	n.end("first")
	n.wantRefused("second", disk, model.ErrInUse)
	wantError(t, n.Disks.Wipes.Request(t.Context(), disk.Path, nil), model.ErrInUse)
	if d := n.disk(disk); d.Owner.UID != "first" || !strings.Contains(d.Reason, fmt.Sprintf("process %d", os.Getpid())) {
		t.Errorf("the disk is listed as %+v", d)
	}
	wantData(t, disk.Path)

	check(t, writer.Close())
	check(t, n.Pods.Bind(t.Context(), "second", "p", ids(disk)))
	wantZeros(t, n.link())
}

func TestNothingIsWipedOnDoubtfulEvidence(t *testing.T) {
	n, disk := nodeWithDisk(t, v1alpha1.AfterUseWipe)
	if err := n.Pods.Bind(t.Context(), "unseen", "p", ids(disk)); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("binding a pod that has no directory: %v", err)
	}
	n.start("pod", disk)
	scribble(t, n.link())

	// The kubelet's whole directory is away, as before its filesystem is mounted.
	pods := filepath.Dir(n.podDir("pod"))
	check(t, os.Rename(pods, pods+".away"))
	wantError(t, n.Disks.Wipes.Request(t.Context(), disk.Path, nil), model.ErrInUse)

	record := filepath.Join(n.config.KubeletDir, "device-plugins", checkpoint.FileName)
	check(t, errors.Join(os.WriteFile(record, []byte("{"), 0o600), os.Rename(pods+".away", pods)))
	n.end("pod")
	n.run()
	testbed.Eventually(t, func() error {
		if d := n.disk(disk); !strings.Contains(d.Reason, "checkpoint cannot be read") {
			return fmt.Errorf("the disk is listed as %+v", d)
		}
		return nil
	})
	wantData(t, disk.Path)
	check(t, os.Remove(record))
	n.await(disk, model.DiskPooled)
}

func TestAReservationLapsesOnlyIfNoPodWasGivenIt(t *testing.T) {
	given, unused := testbed.NewDisk(t, diskBytes), testbed.NewDisk(t, diskBytes)
	n := newNode(t, wholePool("p", v1alpha1.AfterUseWipe, given, unused))
	check(t, n.Pods.Reserve(t.Context(), plugin, "p", ids(given, unused)))
	check(t, os.MkdirAll(n.podDir("pulling"), 0o700))
	check(t, checkpoint.Write(filepath.Join(n.config.KubeletDir, "device-plugins"), []checkpoint.Grant{{
		Pod: "pulling", Container: "c", Resource: "disk.berth.io/p", Response: &pluginapi.ContainerAllocateResponse{},
		Devices: checkpoint.DevicesPerNUMA{checkpoint.NoNUMANode: {ids(given)[0].Short()}},
	}}))
	n.close()
	n.config.ReservationGrace = time.Nanosecond
	n.open()
	n.run()
	n.await(unused, model.DiskPooled)
	n.close()
	n.open()
	if d := n.disk(given); d.State != model.DiskHeld {
		t.Errorf("a disk whose pod is still starting is %+v", d)
	}
	n.run()
	n.end("pulling")
	n.await(given, model.DiskPooled)
}

func TestDoorsThatRaceForTheLastDiskHaveOneWinner(t *testing.T) {
	for range 5 {
		n, disk := nodeWithDisk(t, v1alpha1.AfterUseWipe)
		changed := n.Changed()
		var errs [3]error
		var race sync.WaitGroup
		race.Go(func() { _, errs[0] = n.Volumes.Create(t.Context(), demand("a")) })
		race.Go(func() { errs[1] = n.Pods.Reserve(t.Context(), plugin, "p", ids(disk)) })
		race.Go(func() { _, errs[2] = n.Volumes.Create(t.Context(), demand("b")) })
		race.Wait()
		<-changed
		winners := 0
		for i, err := range errs {
			switch {
			case err == nil:
				winners++
			case i != 1:
				wantMisfit(t, err)
			case !errors.Is(err, model.ErrUnavailable) || !strings.Contains(err.Error(), "held by volume"):
				t.Errorf("the plugin was told %v", err)
			}
		}
		if offered := len(n.View().Offers(plugin)) > 0; winners != 1 || offered != (errs[1] == nil) || len(n.Capacity().Pools[0].Disks) > 0 {
			t.Errorf("answers %v; offered by limit: %v; space %+v", errs, offered, n.Capacity())
		}
	}
}

func TestDisksAreReservedTogetherOrNotAtAll(t *testing.T) {
	a, b := testbed.NewDisk(t, diskBytes), testbed.NewDisk(t, 2*diskBytes)
	n := newNode(t, wholePool("p", v1alpha1.AfterUseWipe, a, b))
	must(n.Volumes.Create(t.Context(), demand("v")))
	wantError(t, n.Pods.Reserve(t.Context(), plugin, "p", ids(b, a)), model.ErrUnavailable)
	if d := n.disk(b); d.State != model.DiskPooled {
		t.Errorf("the other disk is %+v", d)
	}
}
