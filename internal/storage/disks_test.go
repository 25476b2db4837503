//go:build root

package storage_test

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage"
	"berth.io/berth/internal/storage/volumes"
	"berth.io/berth/internal/testbed"
)

func TestADiskThatHoldsAnythingIsNeverWritten(t *testing.T) {
	for reason, spoil := range map[string]func(*testing.T, string){
		"filesystem": func(t *testing.T, path string) { testbed.Command(t, "mkfs.ext4", "-q", path) },
		"swap":       func(t *testing.T, path string) { testbed.Command(t, "mkswap", path) },
		"last MiB":   func(t *testing.T, path string) { writeAt(t, path, diskBytes-512) },
		"exclusive": func(t *testing.T, path string) {
			f := must(os.OpenFile(path, os.O_RDONLY|unix.O_EXCL, 0))
			t.Cleanup(func() { check(t, f.Close()) })
		},
	} {
		// Late, the disk is spoiled after the Pool has found it blank.
		for _, late := range []bool{false, true} {
			t.Run(fmt.Sprint(reason, late), func(t *testing.T) {
				byClaim, byLimit := testbed.NewDisk(t, diskBytes), testbed.NewDisk(t, diskBytes)
				pool := wholePool("p", v1alpha1.AfterUseWipe, byClaim, byLimit)
				n := newNode(t, pool)
				if !late {
					n.setPools()
				}
				spoil(t, byClaim.Path)
				spoil(t, byLimit.Path)
				before := must(os.ReadFile(byClaim.File))
				if !late {
					n.setPools(pool)
				}
				wantError(t, n.Pods.Reserve(t.Context(), plugin, "p", ids(byLimit)), model.ErrUnavailable)
				_, err := n.Volumes.Create(t.Context(), demand("v"))
				wantMisfit(t, err)
				if d := n.disk(byClaim); d.State != model.DiskForeign || !strings.Contains(d.Reason, reason) || !strings.Contains(fmt.Sprint(err), reason) {
					t.Errorf("it is listed as %+v, and a claim is told %v", d, err)
				}
				if !bytes.Equal(before, must(os.ReadFile(byClaim.File))) {
					t.Error("it was written to")
				}
			})
		}
	}
}

func TestUnrecognizedDataIsTakenOnlyWhenAllowed(t *testing.T) {
	disk := testbed.NewDisk(t, diskBytes)
	writeAt(t, disk.Path, 0)
	pool := wholePool("p", v1alpha1.AfterUseWipe, disk)
	pool.Spec.Disks.AllowUnrecognizedData = true
	must(newNode(t, pool).Volumes.Create(t.Context(), demand("v")))
}

func TestAPoolNeverTakesTheLoopDeviceOfAVolume(t *testing.T) {
	files := filePool("files", t.TempDir(), "")
	n := newNode(t, files)
	must(n.Volumes.Create(t.Context(), placement.Demand{Name: "raw", Pool: "files", Bytes: diskBytes}))
	lease := must(n.Volumes.Lock(t.Context(), "raw"))
	defer lease.Unlock()
	check(t, lease.Stage(t.Context(), volumes.Staging{}))
	device := must(lease.Device())

	pool := wholePool("p", v1alpha1.AfterUseWipe)
	// A kubelet puts a loop device of its own on a raw volume.
	stacked := testbed.AttachLoop(t, device.Path, 0)
	pool.Spec.Disks.Paths = []string{device.Path, stacked}
	n.setPools(files, pool)
	_, err := n.Volumes.Create(t.Context(), demand("v"))
	wantMisfit(t, err)
	wantError(t, n.Disks.Wipes.Request(t.Context(), device.Path, nil), model.ErrInUse)
	n.setPools(files)
	testbed.Command(t, "losetup", "--detach", stacked)
	check(t, lease.Detach(t.Context()))
}

func TestAPoolSaysWhenItSelectsNothingOrAnothersDisks(t *testing.T) {
	shared, own := testbed.NewDisk(t, diskBytes), testbed.NewDisk(t, diskBytes)
	senior := wholePool("senior", v1alpha1.AfterUseWipe, shared)
	n := newNode(t, senior)
	n.setPools(wholePool("junior", v1alpha1.AfterUseWipe, shared, own), wholePool("empty", v1alpha1.AfterUseWipe, &testbed.Disk{File: "/absent"}), senior)
	n.close()
	n.open()
	want := []model.Finding{
		{Subject: "pool empty", Problem: "it selects no disk on this node"},
		{Subject: "pool junior", Problem: "it selects " + shared.Path + `, but it belongs to Pool "senior"`},
	}
	if got := n.View().PoolFindings(); !slices.Equal(got, want) || n.disk(shared).Pool != "senior" || n.disk(own).Pool != "junior" {
		t.Errorf("got %v, want %v; the disks are %+v and %+v", got, want, n.disk(shared), n.disk(own))
	}
}

func TestABadEditLeavesTheLastGoodPoolsInForce(t *testing.T) {
	good := filePool("p", t.TempDir(), "64Mi")
	n := newNode(t, good)
	must(n.Volumes.Create(t.Context(), demand("v")))
	for says, pools := range map[string][]v1alpha1.Pool{
		"absolute":        {filePool("p", "relative", "")},
		"cannot change":   {filePool("p", t.TempDir(), "")},
		"twice":           {good, good},
		"belongs to Pool": {good, filePool("q", good.Spec.File.Directory+"/", "")},
		"spec.disks":      {filePool("p", good.Spec.File.Directory, "1Gi"), wholePool("q", v1alpha1.AfterUseWipe)},
	} {
		err := n.SetPools(t.Context(), pools)
		if wantError(t, err, model.ErrInvalid); !strings.Contains(fmt.Sprint(err), says) {
			t.Errorf("got %v, want it to say %q", err, says)
		}
	}
	n.close()
	n.open()
	if capacity := n.Capacity(); len(capacity.Pools) != 1 || capacity.Pools[0].FreeBytes() != 3*diskBytes {
		t.Errorf("the space is %+v", capacity)
	}
}

func TestShrinkingOrDeletingAPoolTakesNothingFromItsHolders(t *testing.T) {
	claimed, limited := testbed.NewDisk(t, diskBytes), testbed.NewDisk(t, diskBytes)
	files := filePool("files", t.TempDir(), "1Gi")
	n := newNode(t, wholePool("p", v1alpha1.AfterUseWipe, claimed, limited), files)
	n.run()
	n.start("pod", limited)
	must(n.Volumes.Create(t.Context(), placement.Demand{Name: "raw", Pool: "p"}))
	must(n.Volumes.Create(t.Context(), placement.Demand{Name: "file", Pool: "files", Bytes: diskBytes}))
	scribble(t, claimed.Path)
	scribble(t, limited.Path)

	for _, pools := range [][]v1alpha1.Pool{
		{wholePool("p", v1alpha1.AfterUseWipe, claimed), filePool("files", files.Spec.File.Directory, "1Mi")},
		nil,
		{wholePool("other", v1alpha1.AfterUseWipe, claimed, limited)},
	} {
		n.setPools(pools...)
		_, err := n.Volumes.Create(t.Context(), placement.Demand{Name: "v", Pool: "other"})
		wantMisfit(t, err)
		n.start("pod", limited)
		wantData(t, n.link())
		for _, name := range []string{"raw", "file"} {
			lease := must(n.Volumes.Lock(t.Context(), name))
			staging := filepath.Join(n.dir, "staging")
			check(t, lease.Stage(t.Context(), volumes.Staging{Path: staging}))
			check(t, filesystem.Unmount(staging))
			check(t, lease.Detach(t.Context()))
			lease.Unlock()
		}
		wantData(t, claimed.Path)
	}
	n.end("pod")
	n.await(limited, model.DiskPooled)
	wantZeros(t, limited.Path)
}

func TestAnOperatorWipesOnlyWhatNobodyUses(t *testing.T) {
	held, foreign := testbed.NewDisk(t, diskBytes), testbed.NewDisk(t, diskBytes)
	testbed.Command(t, "mkfs.ext4", "-q", foreign.Path)
	n := newNode(t, wholePool("p", v1alpha1.AfterUseWipe, held, foreign))
	must(n.Volumes.Create(t.Context(), demand("v")))
	wantError(t, n.Disks.Wipes.Request(t.Context(), held.Path, nil), model.ErrInUse)

	mount := t.TempDir()
	check(t, unix.Mount(foreign.Path, mount, "ext4", 0, ""))
	wantError(t, n.Disks.Wipes.Request(t.Context(), foreign.Path, nil), model.ErrInUse)
	check(t, unix.Unmount(mount, 0))
	testbed.Command(t, "e2fsck", "-fn", foreign.Path)

	var steps []int64
	check(t, n.Disks.Wipes.Request(t.Context(), foreign.Link(), func(wiped, _ int64) { steps = append(steps, wiped) }))
	wantZeros(t, foreign.Path)
	if !slices.IsSorted(steps) || steps[len(steps)-1] != diskBytes || n.disk(foreign).State != model.DiskPooled {
		t.Errorf("progress went %v, and the disk is %+v", steps, n.disk(foreign))
	}
}

func TestAPreviewOfAPoolChangesNothing(t *testing.T) {
	blank, used, other := testbed.NewDisk(t, diskBytes), testbed.NewDisk(t, diskBytes), testbed.NewDisk(t, diskBytes)
	writeAt(t, used.Path, 0)
	config := configIn(filepath.Join(t.TempDir(), "absent"))
	view := must(must(storage.Look(t.Context(), config)).Preview(t.Context(), []v1alpha1.Pool{wholePool("p", v1alpha1.AfterUseWipe, blank, used)}))
	var states []model.DiskState
	for _, d := range must(view.Disks(t.Context(), blank.Path, used.Path, other.Path)) {
		states = append(states, d.State)
	}
	if _, err := os.Lstat(config.Root); err == nil || !slices.Equal(states, []model.DiskState{model.DiskPooled, model.DiskForeign, model.DiskFree}) {
		t.Errorf("the root gives %v, and the states are %v", err, states)
	}
	wantZeros(t, blank.Path)
}

func TestLookingAtADiskNeverMakesUdevProbeIt(t *testing.T) {
	disk := testbed.NewDisk(t, diskBytes)
	// udev watches a node for a close after writing. No other test opens this one.
	dev := t.TempDir()
	check(t, unix.Mount("tmpfs", dev, "tmpfs", 0, ""))
	t.Cleanup(func() { check(t, unix.Unmount(dev, unix.MNT_DETACH)) })
	testbed.Command(t, "cp", "-a", disk.Path, dev)
	watch := must(unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC))
	defer unix.Close(watch)
	must(unix.InotifyAddWatch(watch, dev, unix.IN_CLOSE_WRITE))
	n := newNode(t)
	n.close()
	n.config.Inventory = inventory.New(inventory.Options{Dev: dev})
	n.open()
	n.setPools(wholePool("p", v1alpha1.AfterUseWipe, disk))
	must(n.Disks.Finder.Vacate(t.Context(), n.Disks.View().Record(ids(disk)[0])))
	if _, err := unix.Read(watch, make([]byte, 256)); !errors.Is(err, unix.EAGAIN) {
		t.Errorf("the disk was opened for writing: %v", err)
	}
}
