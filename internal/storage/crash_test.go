//go:build root

package storage_test

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"sigs.k8s.io/yaml"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage"
	"berth.io/berth/internal/storage/volumes"
	"berth.io/berth/internal/testbed"
)

// victimVariable makes the test binary a process that is to be killed.
const victimVariable = "BERTH_TEST_VICTIM"

func victim(dir string, args []string) {
	ctx := context.Background()
	core := must(storage.Open(ctx, configIn(dir)))
	switch args[0] {
	case "create":
		must(core.Volumes.Create(ctx, demand("v")))
	case "delete":
		must(0, core.Volumes.Delete(ctx, "v"))
		time.Sleep(time.Minute) // A wipe may be going on.
	case "snapshot":
		must(core.Volumes.Snapshot(ctx, model.SnapshotRequest{Name: "copy", Source: "v"}))
	case "group":
		must(core.Volumes.SnapshotTogether(ctx, groupOf("s", args[1:]...), nil, nil))
	case "clone":
		must(core.Volumes.Create(ctx, placement.Demand{Name: "copy", Pool: args[1], FSType: placement.Ext4, Source: "v"}))
	case "grow":
		must(core.Volumes.Expand(ctx, "v", 2*must(core.Volumes.Get("v")).SizeBytes, 0))
	case "rebind":
		must(0, core.Volumes.Rebind(ctx, "v", secondClaim))
	case "stage":
		must(0, must(core.Volumes.Lock(ctx, args[1])).Stage(ctx, volumes.Staging{Path: filepath.Join(dir, args[1]), Key: "key"}))
	case "pool":
		pools := make([]v1alpha1.Pool, 1)
		must(0, yaml.Unmarshal([]byte(args[1]), &pools[0]))
		must(0, core.SetPools(ctx, pools))
	case "drain":
		must(0, core.Drains.Start(ctx, args[1]))
		must(0, core.Drains.Follow(ctx, args[1], func(model.Disk) {}))
	case "move":
		moveAsVictim(core, dir, args[1], args[2] == "undo")
	case "rollback":
		must(0, rollBack(core, rollbackTo("s", "a"), noSteps()))
	case "standby":
		standbyAsVictim(core, args[1])
	case "wipe":
		must(0, core.Disks.Wipes.Request(ctx, args[1], func(_, _ int64) {}))
	}
	os.Exit(0)
}

// crash has another process do something on the node's root, and die at a point.
func (n *node) crash(at failpoint.Point, args ...string) {
	n.t.Helper()
	n.close()
	cmd := exec.Command(must(os.Executable()), args...)
	cmd.Env = append(os.Environ(), victimVariable+"="+n.dir, failpoint.Variable+"="+string(at))
	out, _ := cmd.CombinedOutput()
	if cmd.ProcessState.Sys().(syscall.WaitStatus).Signal() != syscall.SIGKILL {
		n.t.Fatalf("%v was not killed at %s: %s\n%s", args, at, cmd.ProcessState, out)
	}
}

// eachPoint runs a test with a file pool or a whole pool, which has a neighbour
// that must come through unharmed. The disk is nil for a file pool.
func eachPoint(t *testing.T, kind string, points []failpoint.Point, test func(*node, failpoint.Point, *testbed.Disk)) {
	for _, point := range points {
		t.Run(kind+"-"+string(point), func(t *testing.T) {
			var disk *testbed.Disk
			pool := filePool("p", t.TempDir(), "1Gi")
			if kind == "whole" {
				disk = testbed.NewDisk(t, diskBytes)
				pool = wholePool("p", v1alpha1.AfterUseWipe, disk)
			}
			beside := filePool("beside", t.TempDir(), "")
			n := newNode(t, pool, beside)
			neighbour := demand("neighbour")
			neighbour.Pool = beside.Name
			must(n.Volumes.Create(t.Context(), neighbour))
			scribble(t, filepath.Join(beside.Spec.File.Directory, "neighbour.img"))
			test(n, point, disk)
			wantData(t, filepath.Join(beside.Spec.File.Directory, "neighbour.img"))
		})
	}
}

func (n *node) poolDir() string {
	for _, p := range n.Pools() {
		if p.Name == "p" {
			return p.Spec.File.Directory
		}
	}
	return ""
}

func (n *node) storageOf(disk *testbed.Disk) string {
	if disk != nil {
		return disk.Path
	}
	return filepath.Join(n.poolDir(), "v.img")
}

func TestAKilledCreateIsFinishedAtTheNextStart(t *testing.T) {
	test := func(n *node, point failpoint.Point, disk *testbed.Disk) {
		n.crash(point, "create")
		n.open()
		if v := must(n.Volumes.Get("v")); v.State != model.VolumeReady {
			n.t.Errorf("the volume is %s", v.State)
		}
		testbed.Command(n.t, "e2fsck", "-fn", n.storageOf(disk))
		scribble(n.t, n.storageOf(disk))
		must(n.Volumes.Create(n.t.Context(), demand("v")))
		wantData(n.t, n.storageOf(disk))
	}
	both := []failpoint.Point{failpoint.CreateReserved, failpoint.CreateOpened, failpoint.CreateFormatted, failpoint.CreateMade, failpoint.CreateCommitted}
	eachPoint(t, "file", append(both, failpoint.CreateAllocated, failpoint.CreateLabelled), test)
	eachPoint(t, "whole", both, test)
}

func TestAKilledDeleteOrWipeIsFinishedAtTheNextStart(t *testing.T) {
	test := func(n *node, point failpoint.Point, disk *testbed.Disk) {
		must(n.Volumes.Create(n.t.Context(), demand("v")))
		scribble(n.t, n.storageOf(disk))
		n.crash(point, "delete")
		n.open()
		_, err := n.Volumes.Get("v")
		wantError(n.t, err, model.ErrNotFound)
		if disk == nil {
			if left := filesIn(n.poolDir()); len(left) > 0 {
				n.t.Errorf("it left %v", left)
			}
			return
		}
		n.run()
		n.await(disk, model.DiskPooled)
		wantZeros(n.t, disk.Path)
	}
	eachPoint(t, "file", []failpoint.Point{failpoint.DeleteRecorded, failpoint.DeleteUnlinked, failpoint.DeleteErased}, test)
	eachPoint(t, "whole", []failpoint.Point{
		failpoint.DeleteRecorded, failpoint.DeleteErased, failpoint.WipeRecorded, failpoint.WipeAdvanced, failpoint.WipeZeroed, failpoint.WipeCommitted,
	}, test)
}

func TestAHalfWipedDiskShowsItsProgressAndGoesToNoClaim(t *testing.T) {
	disk := testbed.NewDisk(t, diskBytes)
	writeAt(t, disk.Path, 0)
	scribble(t, disk.Path)
	n := newNode(t, wholePool("p", v1alpha1.AfterUseWipe, disk))
	n.crash(failpoint.WipeAdvanced, "wipe", disk.Path)
	n.open()
	if d := n.disk(disk); d.State != model.DiskWiping || d.WipedBytes != diskBytes/4 || !strings.Contains(d.Reason, "25%") {
		t.Errorf("the disk is listed as %+v", d)
	}
	_, err := n.Volumes.Create(t.Context(), demand("v"))
	if wantMisfit(t, err); n.Capacity().Pools[0].Wiping != 1 {
		t.Errorf("the space is %+v", n.Capacity())
	}
	n.start("pod", disk)
	wantZeros(t, disk.Path)
}

func TestAnInterruptedWipeDoesNotResumeOverNewData(t *testing.T) {
	disk := testbed.NewDisk(t, diskBytes)
	n := newNode(t)
	n.crash(failpoint.WipeAdvanced, "wipe", disk.Path)
	writeAt(t, disk.Path, 0)
	scribble(t, disk.Path)
	n.open()
	n.run()
	n.await(disk, model.DiskSetAside)
	if count := strings.Count(string(must(os.ReadFile(disk.Path))), "precious"); count != 2 {
		t.Errorf("%d of 2 writes are left", count)
	}
	check(t, n.Disks.Wipes.Request(t.Context(), disk.Path, func(_, _ int64) {}))
}

func TestADiskThatWasChangingHandsWhenTheLedgerWasLostIsSetAside(t *testing.T) {
	eachPoint(t, "whole", []failpoint.Point{failpoint.CreateFormatted, failpoint.WipeAdvanced}, func(n *node, point failpoint.Point, disk *testbed.Disk) {
		if point == failpoint.CreateFormatted {
			n.crash(point, "create")
		} else {
			n.crash(point, "wipe", disk.Path)
		}
		scribble(n.t, disk.Path)
		check(n.t, os.Remove(n.ledgerPath()))
		n.open()
		n.run()
		_, err := n.Volumes.Create(n.t.Context(), demand("v"))
		wantMisfit(n.t, err)
		n.await(disk, model.DiskSetAside)
		wantData(n.t, disk.Path)
		check(n.t, n.Disks.Wipes.Request(n.t.Context(), disk.Path, func(_, _ int64) {}))
	})
}
