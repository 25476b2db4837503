//go:build root

package agent_test

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/node/agent"
	"berth.io/berth/internal/testbed"
)

// eachKind runs a test on a small volume of every pool and type.
func eachKind(t *testing.T, test func(*testing.T, *node, model.Volume)) {
	for _, kind := range []string{"file", "whole"} {
		for _, fsType := range []string{placement.Ext4, placement.XFS, ""} {
			t.Run(kind+"-"+fsType, func(t *testing.T) {
				size := placement.Demand{FSType: fsType, Bytes: 16 * units.Mi}.Size()
				disk := testbed.NewDisk(t, size)
				n := newNode(t)
				if kind == "file" {
					n.filePool("1Gi")
				} else {
					n.wholePool(disk)
				}
				test(t, n, n.create("v", fsType, size))
			})
		}
	}
}

func TestDataSurvivesRestartsAndTheLossOfTheLedger(t *testing.T) {
	eachKind(t, func(t *testing.T, n *node, v model.Volume) {
		n.write(v, "precious")

		n.mount(v)
		n.restart()
		n.wantData(v, "precious")

		n.stop()
		check(t, os.Remove(filepath.Join(n.config.Root, "storage", "ledger.db")))
		n.start()
		want := v
		want.Rebuilt, want.FillDue = true, v.Disk == "" // A label does not say whether the filesystem has grown.
		if again := n.create("v", v.FSType, v.SizeBytes); again != want {
			t.Errorf("rebuilt as %+v, want %+v", again, want)
		}
		n.wantData(v, "precious")
	})
}

func TestAVolumeInUseIsNotDeleted(t *testing.T) {
	eachKind(t, func(t *testing.T, n *node, v model.Volume) {
		n.write(v, "precious")
		n.mount(v)
		_, err := n.DeleteVolume(t.Context(), &spec.DeleteVolumeRequest{VolumeId: v.Name})
		wantCode(t, err, codes.FailedPrecondition)
		if state := must(n.View().Volumes())[0].State; state != model.VolumeInUse {
			t.Errorf("it is listed as %s", state)
		}
		n.wantData(v, "precious")
	})
}

func TestANewVolumeShowsNothingOfAnOldOne(t *testing.T) {
	for _, kind := range []string{"file", "whole"} {
		t.Run(kind, func(t *testing.T) {
			const size = 16 * units.Mi
			disk := testbed.NewDisk(t, size)
			n := newNode(t)
			if n.filePool("16Mi"); kind == "whole" {
				n.wholePool(disk)
			}
			old := n.create("v", "", size)
			n.write(old, strings.Repeat("x", int(size)))
			check(t, n.Volumes.Delete(t.Context(), old.Name))
			if kind == "whole" {
				n.awaitFree(1)
			}
			fresh := n.create("v", "", size)
			data := must(os.ReadFile(n.mount(fresh)))
			n.unmount(fresh)
			if !bytes.Equal(data, make([]byte, size)) {
				t.Error("the new volume is not all zeros")
			}
		})
	}
}

// fill writes until a write fails, and returns how much was written and why no more.
func fill(path string) (written int64, err error) {
	f, err := os.Create(path)
	if err != nil {
		return 0, err
	}
	defer f.Close()
	for block := bytes.Repeat([]byte("x"), 256<<10); err == nil; {
		var n int
		n, err = f.Write(block)
		written += int64(n)
	}
	if syncErr := f.Sync(); syncErr != nil {
		return written, fmt.Errorf("what was accepted was not stored: %s", syncErr.Error())
	}
	return written, err
}

// smallFilesystem mounts an ext4 filesystem at the pool's directory.
func (n *node) smallFilesystem(size int64) (unmount func()) {
	disk := testbed.NewDisk(n.t, size)
	testbed.Command(n.t, "mkfs.ext4", "-q", "-m", "0", "-b", "4096", disk.Path)
	check(n.t, os.MkdirAll(n.poolDir(), 0o700))
	check(n.t, unix.Mount(disk.Path, n.poolDir(), "ext4", 0, ""))
	return func() {
		for _, v := range must(n.View().Volumes()) {
			check(n.t, n.Volumes.Delete(n.t.Context(), v.Name))
		}
		check(n.t, n.SetPools(n.t.Context(), nil))
		n.stop()
		check(n.t, unix.Unmount(n.poolDir(), unix.MNT_DETACH))
	}
}

func TestAFullVolumeOrFilesystemHarmsNoNeighbour(t *testing.T) {
	n := newNode(t)
	defer n.smallFilesystem(128 * units.Mi)()
	n.filePool("1Gi")
	greedy, neighbour := n.create("greedy", placement.Ext4, 24*units.Mi), n.create("neighbour", placement.Ext4, 24*units.Mi)
	n.write(neighbour, "precious")

	written, err := fill(filepath.Join(n.mount(greedy), "big"))
	if !errors.Is(err, syscall.ENOSPC) || written > greedy.SizeBytes || written < greedy.SizeBytes/2 {
		t.Errorf("wrote %d bytes of %d, then %v", written, greedy.SizeBytes, err)
	}
	stats := must(n.NodeGetVolumeStats(t.Context(), &spec.NodeGetVolumeStatsRequest{VolumeId: greedy.Name, VolumePath: n.target(greedy)}))
	if used := stats.GetUsage()[0].GetUsed(); used < written {
		t.Errorf("the statistics say %d bytes are used, after writing %d", used, written)
	}
	n.unmount(greedy)
	if used := must(agent.Volumes(t.Context(), n.config.Root))[0].UsedBytes; used < written || used > greedy.SizeBytes {
		t.Errorf("at rest %d bytes are used, after writing %d", used, written)
	}

	// Someone else takes all that is left of the pool's filesystem.
	if _, err := fill(filepath.Join(n.poolDir(), "intruder")); !errors.Is(err, syscall.ENOSPC) {
		t.Fatal(err)
	}
	_, err = n.Volumes.Create(t.Context(), placement.Demand{Name: "late", Pool: "p", Bytes: units.Mi})
	if misfit, ok := errors.AsType[*placement.Misfit](err); !ok || misfit.MissingBytes < units.Mi {
		t.Errorf("a new volume on a full filesystem: %v", err)
	}
	if written, err := fill(filepath.Join(n.mount(neighbour), "big")); !errors.Is(err, syscall.ENOSPC) || written < neighbour.SizeBytes/2 {
		t.Errorf("the neighbour stored %d bytes, then %v", written, err)
	}
	n.wantData(neighbour, "precious")
}

func TestTrimmingGivesNoPromisedSpaceAway(t *testing.T) {
	n := newNode(t)
	defer n.smallFilesystem(192 * units.Mi)()
	n.filePool("1Gi")
	v := n.create("v", placement.Ext4, 64*units.Mi)
	n.write(v, "precious")
	before := n.Capacity().Pools[0].FreeBytes()

	target := n.mount(v)
	if out, err := exec.Command("fstrim", target).CombinedOutput(); err == nil || !strings.Contains(string(out), "not supported") {
		t.Errorf("fstrim ended with %v: %s", err, out)
	}
	if after := n.Capacity().Pools[0].FreeBytes(); after > before+units.Mi {
		t.Errorf("the pool's space grew from %d to %d", before, after)
	}
	testbed.Eventually(t, func() error {
		var stat unix.Stat_t
		if err := unix.Stat(filepath.Join(n.poolDir(), "v.img"), &stat); err != nil || stat.Blocks*512 < v.SizeBytes {
			return fmt.Errorf("the backing file holds %d bytes: %w", stat.Blocks*512, err)
		}
		return nil
	})
	n.wantData(v, "precious")
}

func TestFilesystemsUseNothingThatLinux510Lacks(t *testing.T) {
	n := newNode(t)
	n.filePool("1Gi")
	config := filepath.Join(n.dir, "mke2fs.conf")
	check(t, os.WriteFile(config, []byte("[fs_types]\next4 = {\nfeatures = extent,has_journal,orphan_file,fast_commit\n}\nsmall = {\ninode_ratio = 4096\n}\n"), 0o600))
	t.Setenv("MKE2FS_CONFIG", config)
	n.create("ext4", placement.Ext4, 0)
	n.create("xfs", placement.XFS, 0)

	report := testbed.Command(t, "dumpe2fs", "-h", filepath.Join(n.poolDir(), "ext4.img"))
	if !strings.Contains(report, "metadata_csum") || strings.Contains(report, "orphan_file") || strings.Contains(report, "fast_commit") {
		t.Errorf("ext4 was made as:\n%s", report)
	}
	report = testbed.Command(t, "xfs_db", "-r", "-c", "info", filepath.Join(n.poolDir(), "xfs.img"))
	for _, feature := range []string{"crc=1", "bigtime=1", "inobtcount=0"} {
		if !strings.Contains(report, feature) {
			t.Errorf("XFS was made without %s:\n%s", feature, report)
		}
	}
}

func TestADiskThatReturnsUnderAnotherNameBringsItsVolumeBack(t *testing.T) {
	a, b := testbed.NewDisk(t, 16*units.Mi), testbed.NewDisk(t, 32*units.Mi)
	n := newNode(t)
	n.wholePool(a, b)
	small, large := n.create("small", placement.Ext4, 0), n.create("large", placement.Ext4, 0)
	if small.SizeBytes != 16*units.Mi || large.SizeBytes != 32*units.Mi {
		t.Fatalf("best fit gave %d, then %d bytes", small.SizeBytes, large.SizeBytes)
	}
	n.write(small, "small")
	n.write(large, "large")

	a.Detach(t)
	testbed.AssertNoLeaks(t, filepath.Dir(a.File))
	wantCode(t, n.stage(small), codes.Unavailable)
	if listed := must(n.View().Volumes())[1]; listed.State != model.VolumeMissing || len(must(n.View().Check(t.Context()))) > 1 {
		t.Errorf("with its disk away: %+v", listed)
	}
	n.wantData(large, "large")

	n.stop()
	b.Detach(t)
	testbed.AssertNoLeaks(t, filepath.Dir(b.File))
	b.Attach(t)
	n.start()
	a.Attach(t)
	n.wantData(small, "small")
	n.wantData(large, "large")
}
