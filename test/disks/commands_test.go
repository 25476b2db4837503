package disks_test

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"berth.io/berth/internal/model"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
)

// withAndWithoutADaemon runs a test both ways.
func withAndWithoutADaemon(t *testing.T, test func(t *testing.T, start func() *berthnode.Berth)) {
	t.Run("alone", func(t *testing.T) { test(t, func() *berthnode.Berth { return berthnode.New(t) }) })
	t.Run("beside an agent", func(t *testing.T) {
		test(t, func() *berthnode.Berth { return startAgent(berthnode.New(t), t.TempDir()) })
	})
}

func TestAPreviewSaysWhatAPoolWouldTakeAndChangesNothing(t *testing.T) {
	withAndWithoutADaemon(t, func(t *testing.T, start func() *berthnode.Berth) {
		blank, used := testbed.NewDisk(t, diskBytes), formatted(t)
		before, b := read(t, used.Path), start()
		file := write(t, filepath.Join(t.TempDir(), "pool.yaml"), pool("raw", "Wipe", blank, used))
		states := map[string]model.DiskState{}
		for _, d := range berthnode.Items[model.Disk](b, "disks", "-f", file) {
			states[d.Path] = d.State
		}
		if len(states) != 2 || states[blank.Path] != model.DiskPooled || states[used.Path] != model.DiskForeign {
			t.Errorf("the preview shows %v", states)
		}
		contains(t, b.Must("disks", used.Link()), "Foreign", `a filesystem (ext4) labelled "photos"`)
		if d := describe(b, blank); d.State != model.DiskFree || d.SizeBytes != diskBytes || !bytes.Equal(before, read(t, used.Path)) {
			t.Errorf("the preview changed something; the blank disk is %+v", d)
		}

		nothing := b.Run(pool("none", "Wipe", &testbed.Disk{File: file}), "disks", "-f", "-", "-o", "json")
		ends(t, nothing, 0, "pool none: it selects no disk")
		contains(t, nothing.Stdout, `"items": []`)
		ends(t, b.Run(pool("a", "Wipe", blank)+pool("b", "Wipe", blank), "disks", "-f", "-"), 0, "pool b", `belongs to Pool "a"`)
	})
}

func TestListingDisksMakesNoRoot(t *testing.T) {
	disk, b := testbed.NewDisk(t, diskBytes), berthnode.New(t)
	b.MustWith(pool("raw", "Wipe", disk), "disks", "-f", "-")
	ends(t, b.Run("", "disk", "wipe", disk.Path), 2)
	if _, err := os.Stat(b.Root); err == nil {
		t.Error("the root was made")
	}
}

func TestAWipeNamesItsVictimAndNeedsConsent(t *testing.T) {
	withAndWithoutADaemon(t, func(t *testing.T, start func() *berthnode.Berth) {
		disk := formatted(t)
		before, b := read(t, disk.Path), start()
		ends(t, b.Run("", "disk", "wipe", disk.Link()), 2, disk.Path, "16Mi", "photos", "--yes")

		mount := t.TempDir()
		if err := syscall.Mount(disk.Path, mount, "ext4", syscall.MS_RDONLY, ""); err != nil {
			t.Fatal(err)
		}
		refused := b.Run("", "disk", "wipe", disk.Path, "--yes")
		if err := syscall.Unmount(mount, 0); err != nil {
			t.Fatal(err)
		}
		ends(t, refused, 1, "mounted at "+mount)
		if !bytes.Equal(before, read(t, disk.Path)) {
			t.Fatal("a refused wipe wrote")
		}

		ends(t, b.Run("", "disk", "wipe", string(describe(b, disk).ID), "--yes"), 0, "100% of 16Mi")
		if d := describe(b, disk); !isBlank(t, disk) || d.State != model.DiskFree {
			t.Errorf("after the wipe the disk is %+v", d)
		}
	})
}

func TestADiskOfUnknownOwnershipStaysSetAsideUntilItIsWiped(t *testing.T) {
	disk, kubelet := testbed.NewDisk(t, diskBytes), t.TempDir()
	b := berthnode.New(t)
	startAgent(b, kubelet, "--pools", write(t, filepath.Join(t.TempDir(), "pool.yaml"), pool("raw", "Wipe", disk)))
	ends(t, b.Run("", "disk", "confirm", disk.Path, "--yes"), 2, "not set aside")
	b.Stop()
	for _, record := range []string{"storage/ledger.db", "owners.json"} {
		if err := os.Remove(filepath.Join(b.Root, record)); err != nil {
			t.Fatal(err)
		}
	}
	startAgent(b, kubelet)
	ends(t, b.Run("", "disk", "confirm", disk.Path), 2, "--yes")
	ends(t, b.Run("", "disk", "confirm", disk.Path, "--yes"), 1, "stays set aside", "berth disk wipe")
	b.Must("disk", "wipe", disk.Path, "--yes")
	if d := describe(b, disk); d.State != model.DiskPooled {
		t.Errorf("after the wipe the disk is %+v", d)
	}
}

func TestBadInputIsNamedAndEndsWithTwo(t *testing.T) {
	b, dir := berthnode.New(t), t.TempDir()
	file := write(t, filepath.Join(dir, "file"), "precious")
	typo := write(t, filepath.Join(dir, "typo.yaml"), strings.Replace(pool("raw", "Wipe", &testbed.Disk{File: file}), "afterUse", "afterUes", 1))
	pod := write(t, filepath.Join(dir, "pod.yaml"), tenant("p", ""))
	agent := func(args ...string) []string { return append([]string{"agent", "--kubelet-dir", dir}, args...) }
	for want, args := range map[string][]string{
		"absent: no such disk":   {"disks", filepath.Join(dir, "absent")},
		"file: no such disk":     {"disk", "wipe", file, "--yes"},
		"name cannot be empty":   {"disk", "wipe", "", "--yes"},
		"accepts 1 arg":          {"disk", "wipe", "--yes"},
		"drain, wipe or confirm": {"disk"},
		"unknown command":        {"disk", "erase"},
		"typo.yaml:7":            {"disks", "-f", typo},
		"no Pool to preview":     {"disks", "-f", pod},
		"use one of json":        {"who", "--kubelet-dir", dir, "-o", "xml"},
		"afterUes":               agent("--pools", typo),
		"gone.yaml":              agent("--pools", filepath.Join(dir, "gone.yaml")),
		"lost.yaml":              agent("--config", filepath.Join(dir, "lost.yaml")),
		"cuont":                  agent("--device", "{name: a, groups: [{cuont: 1}]}"),
		"cannot be negative":     agent("--fuse", "-1"),
		"165592":                 agent("--fuse", "1000000"),
		"--listen takes":         agent("--listen", "8080"),
		"cannot name a node":     agent("--node-name", "A B"),
		"--node-labels":          agent("--node-labels", "a b=c"),
		"--kubelet-dir cannot ":  agent("--kubelet-dir", ""),
	} {
		ends(t, b.Run("", args...), 2, want)
	}
	if _, err := os.Stat(b.Root); err == nil || string(read(t, file)) != "precious" {
		t.Error("bad input changed something")
	}
}
