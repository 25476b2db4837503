//go:build root

package blockdev_test

import (
	"bytes"
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/command"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/testbed"
)

const mib = 1 << 20

func TestMain(m *testing.M) { testbed.Main(m) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func read(t *testing.T, path string) []byte {
	t.Helper()
	data, err := os.ReadFile(path)
	must(t, err)
	return data
}

func nodeOf(t *testing.T, host blockdev.Host, name string) blockdev.Node {
	dir := filepath.Join(host.Sys, "class/block", name)
	number, err := blockdev.ParseNumber(string(read(t, dir+"/dev")))
	must(t, err)
	seq, err := strconv.ParseUint(strings.TrimSpace(string(read(t, dir+"/diskseq"))), 10, 64)
	must(t, err)
	return blockdev.Node{Name: name, Path: filepath.Join(host.Dev, name), Number: number, Seq: seq}
}

var machine = blockdev.Host{Sys: "/sys", Dev: "/dev", Proc: "/proc"}

// filledDisk has no zero byte.
func filledDisk(t *testing.T, size int) (*testbed.Disk, blockdev.Node) {
	disk := testbed.NewDisk(t, int64(size))
	must(t, os.WriteFile(disk.Path, bytes.Repeat([]byte{0xa5}, size), 0))
	return disk, nodeOf(t, machine, filepath.Base(disk.Path))
}

func open(t *testing.T, node blockdev.Node, access blockdev.Access, others ...blockdev.Node) *blockdev.Device {
	t.Helper()
	device, err := blockdev.Open(node, access, others...)
	must(t, err)
	t.Cleanup(func() { must(t, device.Close()) })
	return device
}

func ignoreProgress(int64) error { return nil }

func TestOpenIsExclusiveAndNeverClaimsAnotherDisk(t *testing.T) {
	disk, node := filledDisk(t, mib)
	open(t, node, blockdev.ReadOnly)
	if _, err := blockdev.Open(node, blockdev.ReadOnly); !errors.Is(err, blockdev.ErrBusy) {
		t.Errorf("a second open: %v", err)
	}
	// An attempt to claim any of these would say ErrBusy, or succeed.
	earlier, renumbered, file := node, node, node
	earlier.Seq--
	renumbered.Number.Minor++
	file.Path = disk.File
	for _, stale := range []blockdev.Node{earlier, renumbered, file} {
		if _, err := blockdev.Open(stale, blockdev.ReadWrite); !errors.Is(err, blockdev.ErrChanged) {
			t.Errorf("%+v: %v", stale, err)
		}
	}
}

func TestCloseFreesTheDiskAtOnceWhileProgramsStart(t *testing.T) {
	_, node := filledDisk(t, mib)
	ctx, cancel := context.WithCancel(t.Context())
	var starting sync.WaitGroup
	defer starting.Wait()
	defer cancel()
	for range 4 {
		starting.Go(func() {
			for ctx.Err() == nil {
				_, _ = command.Run(ctx, "true") // only its start matters
			}
		})
	}
	dir := t.TempDir()
	for round := range 300 {
		device, err := blockdev.Open(node, blockdev.ReadOnly)
		must(t, err)
		_, err = device.IsZero(0, 4096)
		must(t, errors.Join(err, device.Close()))
		// The mount claims the disk, and only then finds that it has no filesystem.
		if err := unix.Mount(node.Path, dir, "ext4", unix.MS_RDONLY|unix.MS_SILENT, ""); !errors.Is(err, unix.EINVAL) {
			t.Fatalf("round %d: %v", round, err)
		}
	}
}

func TestZeroStopsAndResumesWhereItReported(t *testing.T) {
	const size = 3*mib + 512
	disk, node := filledDisk(t, size)
	device := open(t, node, blockdev.ReadWrite)
	ctx, cancel := context.WithCancel(t.Context())
	var offsets []int64
	record := func(offset int64) error {
		offsets = append(offsets, offset)
		cancel()
		return nil
	}
	if err := device.Zero(ctx, 0, mib+1, record); !errors.Is(err, context.Canceled) {
		t.Fatalf("got %v", err)
	}
	if data := read(t, disk.File); bytes.Count(data, []byte{0}) != mib || bytes.IndexByte(data, 0xa5) != mib {
		t.Fatal("the zeros are not exactly the first MiB")
	}
	must(t, device.Zero(t.Context(), offsets[0], mib, record))
	if want := []int64{mib, 2 * mib, 3 * mib, size}; !slices.Equal(offsets, want) {
		t.Errorf("progress was %v, want %v", offsets, want)
	}
	if !bytes.Equal(read(t, disk.File), make([]byte, size)) {
		t.Error("data is left")
	}
}

func TestZeroLeavesNothingInAnyPathsCache(t *testing.T) {
	disk, node := filledDisk(t, mib)
	second := testbed.AttachLoop(t, disk.File, 0)
	device := open(t, node, blockdev.ReadWrite, nodeOf(t, machine, filepath.Base(second)))
	read(t, disk.Path)
	read(t, second)
	must(t, device.Zero(t.Context(), 0, blockdev.ZeroChunk, ignoreProgress))
	for _, path := range []string{disk.Path, second} {
		if !bytes.Equal(read(t, path), make([]byte, mib)) {
			t.Errorf("%s still shows data", path)
		}
	}
}

func TestZeroRefusesBadRangesAndReadOnlyAccess(t *testing.T) {
	for _, c := range []struct {
		access      blockdev.Access
		from, chunk int64
	}{{blockdev.ReadOnly, 0, mib}, {blockdev.ReadWrite, -1, mib}, {blockdev.ReadWrite, mib + 1, mib}, {blockdev.ReadWrite, 0, 511}} {
		disk, node := filledDisk(t, mib)
		err := open(t, node, c.access).Zero(t.Context(), c.from, c.chunk, ignoreProgress)
		if err == nil || bytes.IndexByte(read(t, disk.File), 0) >= 0 {
			t.Errorf("%+v was not refused: %v", c, err)
		}
	}
}

func TestRereadForgetsPartitionsThatWereErased(t *testing.T) {
	for _, flags := range []uint32{0, unix.LO_FLAGS_PARTSCAN} {
		disk := testbed.NewDisk(t, 4*mib)
		disk.Unplug(t)
		path := testbed.AttachLoop(t, disk.File, flags)
		testbed.AddPartition(t, path, 3, mib, mib)
		node := nodeOf(t, machine, filepath.Base(path))
		must(t, open(t, node, blockdev.ReadWrite).RereadPartitions())
		if _, err := os.Stat("/sys/class/block/" + node.Name + "p3"); !errors.Is(err, os.ErrNotExist) {
			t.Errorf("flags %#x: the partition is still there: %v", flags, err)
		}
	}
}
