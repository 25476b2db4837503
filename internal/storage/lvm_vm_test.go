//go:build vm

package storage_test

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/volumes"
	"berth.io/berth/internal/testbed"
)

// stageLogical returns a raw volume's device, or the directory where a volume is mounted until the test ends.
func (n *node) stageLogical(name string) string {
	n.t.Helper()
	lease, path := must(n.Volumes.Lock(n.t.Context(), name)), filepath.Join(n.dir, name)
	defer lease.Unlock()
	check(n.t, lease.Stage(n.t.Context(), volumes.Staging{Path: path}))
	if lease.FSType == "" {
		return must(lease.Device()).Path
	}
	n.t.Cleanup(func() { _ = unix.Unmount(path, 0) }) // The test may have done so.
	return path
}

// cover writes a letter over the start of a file or device, durably.
func cover(t *testing.T, path string, letter byte, mebibytes int64) {
	t.Helper()
	f := must(os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o600))
	must(f.Write(bytes.Repeat([]byte{letter}, int(mebibytes*units.Mi))))
	check(t, errors.Join(f.Sync(), f.Close()))
}

// wantCovered expects what cover wrote, and then that many MiB of zeros.
func wantCovered(t *testing.T, path string, letter byte, mebibytes, zeros int64) {
	t.Helper()
	want := append(bytes.Repeat([]byte{letter}, int(mebibytes*units.Mi)), make([]byte, zeros*units.Mi)...)
	if got := must(os.ReadFile(path)); !bytes.Equal(got, want) {
		t.Errorf("%s has %d bytes, %d of them zero; want %d MiB of %q and %d of zeros", path, len(got), bytes.Count(got, []byte{0}), mebibytes, letter, zeros)
	}
}

func TestLVMVolumesGrowCopyAndLeaveNothingBehind(t *testing.T) {
	for _, spec := range []string{"", "thin: {}"} {
		t.Run(spec, func(t *testing.T) {
			n := newNode(t, lvmPool(spec, lvmDisks(t, 72)...))
			all := n.capacity().FreeBytes() / units.Mi
			must(n.Volumes.Create(t.Context(), demand("v")))
			data := filepath.Join(n.stageLogical("v"), "data")
			cover(t, data, 'a', 2)
			snapshot := must(n.Volumes.Snapshot(t.Context(), model.SnapshotRequest{Name: "snapshot", Source: "v"}))
			cover(t, data, 'b', 2)
			must(n.Volumes.Expand(t.Context(), "v", 24*units.Mi, 0))
			wantError(t, n.Volumes.Delete(t.Context(), "v"), model.ErrInUse)

			larger := demand("restored")
			larger.Bytes = 20 * units.Mi
			must(n.Volumes.Create(t.Context(), must(larger.From(snapshot.Origin()))))
			check(t, n.Volumes.Delete(t.Context(), "snapshot"))
			restored := n.stageLogical("restored")
			wantCovered(t, filepath.Join(restored, "data"), 'a', 2, 0)
			wantCovered(t, data, 'b', 2, 0)

			check(t, errors.Join(unix.Unmount(restored, 0), unix.Unmount(filepath.Dir(data), 0)))
			check(t, errors.Join(n.Volumes.Delete(t.Context(), "v"), n.Volumes.Delete(t.Context(), "restored")))
			n.awaitCapacity(all)
			n.allocate("next", all)
			next := n.stageLogical("next")
			writeAt(t, next, 0) // A thin pool hands out an old block.
			if got := must(os.ReadFile(next)); bytes.Count(got, []byte{0}) != len(got)-len("precious") {
				t.Error("the next volume shows old data")
			}
		})
	}
}

func TestLVMUsesAnExistingGroupAndLeavesItsVolumesAlone(t *testing.T) {
	disks := lvmDisks(t, 32)
	cover(t, disks[0].Path, 'x', 40)
	testbed.Command(t, "lvm", "vgcreate", "--devices", disks[0].Path, "theirs", disks[0].Path)
	testbed.Command(t, "lvm", "lvcreate", "--devices", disks[0].Path, "--noudevsync", "-Zn", "-L8m", "-n", "own", "theirs")
	n := newNode(t, lvmPool("volumeGroup: theirs"))
	n.awaitCapacity(28)
	n.allocate("v", 8)
	cover(t, n.stageLogical("v"), 'a', 4)
	n.crash(failpoint.WipeAdvanced, "grow")
	n.open()
	wantCovered(t, n.stageLogical("v"), 'a', 4, 12)
	wantMessage(t, n.Drains.Start(t.Context(), disks[0].Path), "not berth's")
	check(t, n.Volumes.Delete(t.Context(), "v"))
	n.awaitCapacity(28)
	testbed.Command(t, "dmsetup", "mknodes", "theirs-own") // This fails unless it is still active.
	wantCovered(t, "/dev/mapper/theirs-own", 'x', 8, 0)
}

func TestLVMThinPoolThatFillsRefusesVolumesAndNamesThoseAtRisk(t *testing.T) {
	disks := lvmDisks(t, 40, 128)
	n := newNode(t, lvmPool("thin: {overcommit: 3, fillLimit: 70}", disks[0]))
	n.run()
	n.awaitCapacity(96)
	n.allocate("v", 64)
	n.awaitCapacity(32)
	cover(t, n.stageLogical("v"), 'a', 24)
	n.awaitCapacity(0)
	_, err := n.Volumes.Create(t.Context(), rawDemand("more", 4))
	wantMessage(t, err, "75% full")
	if ailments := must(n.View().Health("v")); len(ailments) != 1 || ailments[0].Reason != "ThinPoolFilling" {
		t.Errorf("its ailments are %v", ailments)
	}
	if risks := n.View().Risks(); len(risks) != 1 || risks[0].Cause != model.CauseThinPoolFilling || len(risks[0].Volumes) != 1 {
		t.Errorf("the risks are %+v", risks)
	}

	// On a larger disk, its thin pool gets the extents that it lacked.
	n.setPools(lvmPool("thin: {overcommit: 3, fillLimit: 70}", disks...))
	n.drain(disks[0])
	wantCovered(t, n.stageLogical("v"), 'a', 24, 40)
	if ailments := must(n.View().Health("v")); len(ailments) > 0 {
		t.Errorf("after the drain, its ailments are %v", ailments)
	}
}

func blockNode(path string) blockdev.Node {
	number, _ := blockdev.NumberAt(path)
	return blockdev.Node{Name: blockdev.Machine.Name(number), Path: path, Number: number}
}

func (n *node) drain(d *testbed.Disk) {
	n.t.Helper()
	check(n.t, n.Drains.Start(n.t.Context(), d.Path))
	n.await(d, model.DiskDrained)
	wantZeros(n.t, d.Path)
}

func TestLVMDrainsVolumesThatLieOnSeveralDisks(t *testing.T) {
	for spec, sizes := range map[string][]int64{"span: true": {16, 12, 12, 8}, "stripes: 2": {24, 20, 16}, "stripes: 2, thin: {}": {40, 36, 32}} {
		t.Run(spec, func(t *testing.T) {
			disks := lvmDisks(t, sizes...)
			n := newNode(t, lvmPool(spec, disks[:2]...))
			n.allocate("v", 16)
			must(n.Volumes.Expand(t.Context(), "v", 24*units.Mi, 0))
			cover(t, n.stageLogical("v"), 'a', 24)
			n.setPools(lvmPool(spec, disks...))
			n.crash(failpoint.DrainMoved, "drain", disks[0].Path)
			n.open()
			n.drain(disks[0])
			wantCovered(t, n.stageLogical("v"), 'a', 24, 0)
		})
	}
}

func TestLVMStagesAndDrainsAVolumeWhoseMoveARebootInterrupted(t *testing.T) {
	for _, spec := range []string{"thin: {}", ""} {
		t.Run(spec, func(t *testing.T) {
			disks := lvmDisks(t, 40, 40)
			n := newNode(t, lvmPool(spec, disks[0]))
			// A move stops between segments to be told to go on, and the gap gives a thick volume two.
			n.allocate("v", 8)
			n.allocate("gap", 4)
			must(n.Volumes.Expand(t.Context(), "v", 16*units.Mi, 0))
			cover(t, n.stageLogical("v"), 'a', 16)
			n.setPools(lvmPool(spec, disks...))
			n.crash(failpoint.DrainRecorded, "drain", disks[0].Path)

			move := exec.Command("lvm", "pvmove", "--interval", "3600", "--noudevsync", "--devices", disks[0].Path+","+disks[1].Path,
				"--config", "global/use_lvmpolld=0 activation/monitoring=0 activation/udev_rules=0", disks[0].Path)
			move.Stderr = t.Output()
			progress := bufio.NewScanner(must(move.StdoutPipe()))
			check(t, move.Start())
			for progress.Scan() {
				if strings.Contains(progress.Text(), "Moved") {
					break
				}
			}
			testbed.Command(t, "lvm", "vgs", "--devices", disks[0].Path+","+disks[1].Path) // It waits for pvmove's lock.
			check(t, move.Process.Kill())
			_ = move.Wait() // It was killed.
			check(t, blockdev.Machine.RemoveHolders(t.Context(), blockNode(disks[0].Path), blockNode(disks[1].Path)))
			if must(toolOn(disks).Report(t.Context()))[0].Move.From == "" {
				t.Fatal("no move was interrupted")
			}

			n.open()
			wantCovered(t, n.stageLogical("v"), 'a', 16, 0)
			n.drain(disks[0])
			wantCovered(t, n.stageLogical("v"), 'a', 16, 0)
		})
	}
}

func TestLVMFinishesOrUndoesAChangeKilledAtAnyStep(t *testing.T) {
	steps := []struct {
		verb   string
		points []failpoint.Point
	}{
		{"create", []failpoint.Point{failpoint.CreateReserved, failpoint.CreateAllocated, failpoint.CreateOpened, failpoint.CreateFormatted, failpoint.CreateMade, failpoint.CreateCommitted}},
		{"grow", []failpoint.Point{failpoint.GrowRecorded, failpoint.GrowAllocated, failpoint.GrowExtended, failpoint.GrowMade, failpoint.GrowCommitted}},
		{"snapshot", []failpoint.Point{failpoint.CreateReserved, failpoint.CreateAllocated, failpoint.CopyFrozen, failpoint.CopyCaptured, failpoint.CopyThawed, failpoint.CreateLabelled, failpoint.CreateMade}},
		{"delete", []failpoint.Point{failpoint.DeleteRecorded, failpoint.DeleteUnlinked, failpoint.DeleteErased, failpoint.WipeAdvanced, failpoint.WipeZeroed}},
	}
	thickOnly := []failpoint.Point{failpoint.CopyFrozen, failpoint.CopyCaptured, failpoint.CopyThawed, failpoint.WipeAdvanced, failpoint.WipeZeroed}
	for kind, spec := range map[string]string{"thick": "", "thin": "thin: {}"} {
		t.Run(kind, func(t *testing.T) {
			disks := lvmDisks(t, 1100)
			n := newNode(t, lvmPool(spec, disks...))
			all := n.capacity().FreeBytes() / units.Mi
			// A raw volume waits until a disk of this size has been read.
			testbed.Eventually(t, func() error {
				_, err := n.Volumes.Create(t.Context(), rawDemand("neighbour", 4))
				return err
			})
			cover(t, n.stageLogical("neighbour"), 'n', 4)
			for _, step := range steps {
				for _, point := range step.points {
					if kind == "thick" || !slices.Contains(thickOnly, point) && (step.verb != "snapshot" || point != failpoint.CreateAllocated) {
						n.survive(step.verb, point)
					}
				}
			}
			n.awaitCapacity(all - 4)
			wantCovered(t, n.stageLogical("neighbour"), 'n', 4, 0)
			for name, lv := range must(toolOn(disks).Report(t.Context()))[0].Volumes {
				if !strings.Contains(name, "neighbour") && lv.MetadataBytes == 0 {
					t.Errorf("%s is left", name)
				}
			}
		})
	}
}

func TestLVMStartsWithoutTheDiskOfAThinVolumeThatWasGrowing(t *testing.T) {
	disks := lvmDisks(t, 128)
	n := newNode(t, lvmPool("thin: {}", disks...))
	n.allocate("v", 4)
	n.crash(failpoint.GrowRecorded, "grow")
	testbed.Deactivate(t, disks...)
	disks[0].Unplug(t)
	n.open()
	if v := must(n.View().Volumes())[0]; v.State != model.VolumeMissing {
		t.Errorf("without its disk: %+v", v)
	}
	n.close()
	disks[0].Attach(t)
	n.open()
	if v := must(n.Volumes.Get("v")); v.SizeBytes != 8*units.Mi {
		t.Errorf("with its disk back: %+v", v)
	}
}

func TestLVMDiscardsNoThinPoolThatHoldsAVolume(t *testing.T) {
	disks := lvmDisks(t, 128)
	n := newNode(t, lvmPool("thin: {}", disks...))
	n.allocate("v", 4)
	group := must(toolOn(disks).Report(t.Context()))[0]
	for name, lv := range group.Volumes {
		if lv.MetadataBytes > 0 {
			wantError(t, n.Discard(t.Context(), group.Name, name), model.ErrInUse)
		}
	}
	wantCovered(t, n.stageLogical("v"), 0, 0, 4)
}

// survive kills one change of the volume v, and checks what the next start makes of it.
func (n *node) survive(verb string, point failpoint.Point) {
	t, data := n.t, filepath.Join(n.dir, "v", "data")
	t.Log(verb, point)
	_ = unix.Unmount(filepath.Dir(data), 0) // It may not be mounted.
	var before model.Volume
	switch _, err := n.Volumes.Get("v"); {
	case verb == "create":
		check(t, n.Volumes.Delete(t.Context(), "v"))
	case err != nil || verb == "snapshot" && must(n.Volumes.Get("v")).SizeBytes > diskBytes:
		check(t, n.Volumes.Delete(t.Context(), "v"))
		must(n.Volumes.Create(t.Context(), demand("v")))
		fallthrough
	default:
		if before = must(n.Volumes.Get("v")); verb != "delete" {
			cover(t, filepath.Join(n.stageLogical("v"), "data"), 'a', 1)
		}
	}
	n.crash(point, verb)
	n.open()
	n.run()
	v, err := n.Volumes.Get("v")
	switch verb {
	case "create":
		testbed.Command(t, "e2fsck", "-fn", must(deviceOf(n, "v")))
	case "grow":
		if wantCovered(t, data, 'a', 1, 0); v.SizeBytes != 2*before.SizeBytes {
			t.Errorf("killed at %s, it grew from %d to %d", point, before.SizeBytes, v.SizeBytes)
		}
	case "snapshot":
		cover(t, data, 'b', 1) // It is not left frozen.
		if copied, err := n.Volumes.Get("copy"); err == nil {
			must(n.Volumes.Create(t.Context(), must(placement.Demand{Name: "restored", Pool: "p", Bytes: diskBytes, FSType: placement.Ext4}.From(copied.Origin()))))
			restored := n.stageLogical("restored")
			wantCovered(t, filepath.Join(restored, "data"), 'a', 1, 0)
			check(t, errors.Join(unix.Unmount(restored, 0), n.Volumes.Delete(t.Context(), "restored"), n.Volumes.Delete(t.Context(), "copy")))
		}
	case "delete":
		wantError(t, err, model.ErrNotFound)
	}
	testbed.Eventually(t, func() error {
		if capacity := n.capacity(); capacity.Wiping > 0 {
			return fmt.Errorf("the space is %+v", capacity)
		}
		return nil
	})
}

func deviceOf(n *node, name string) (string, error) {
	lease, err := n.Volumes.Lock(n.t.Context(), name)
	if err != nil {
		return "", err
	}
	defer lease.Unlock()
	device, err := lease.Device()
	return device.Path, err
}
