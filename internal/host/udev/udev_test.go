package udev_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/host/udev"
	"berth.io/berth/internal/testbed"
)

func TestEachOwnerHidesItsOwnDisksAndAPartitionNeverItsWholeDisk(t *testing.T) {
	daemon := udev.Daemon{Dir: t.TempDir(), Sys: t.TempDir()}
	devices := map[string][2]string{
		"sda": {"diskseq", "1"}, "sda/sda1": {"partition", "1"}, "sda/sda2": {"partition", "2"},
		"sdb": {"diskseq", "2"}, "sdb/sdb1": {"partition", "1"}, "sdc": {"diskseq", "3"},
	}
	testbed.Check(t, os.MkdirAll(daemon.Sys+"/class/block", 0o700))
	for device, attribute := range devices {
		dir := filepath.Join(daemon.Sys, "block", device)
		testbed.Check(t, os.MkdirAll(dir, 0o700))
		testbed.Check(t, os.WriteFile(filepath.Join(dir, attribute[0]), []byte(attribute[1]), 0o600))
		testbed.Check(t, os.Symlink(dir, filepath.Join(daemon.Sys, "class/block", filepath.Base(device))))
	}
	hide := func(owner, listed, announced string, disks ...blockdev.Node) {
		t.Helper()
		testbed.Check(t, daemon.Hide(owner, disks))
		entries, _ := filepath.Glob(daemon.Dir + "/berth/*")
		events, _ := filepath.Glob(daemon.Sys + "/class/block/*/uevent")
		testbed.WantEqual(t, "the list", strings.ReplaceAll(strings.Join(entries, " "), daemon.Dir+"/berth/", ""), listed)
		testbed.WantEqual(t, "the events", strings.NewReplacer(daemon.Sys+"/class/block/", "", "/uevent", "").Replace(strings.Join(events, " ")), announced)
		testbed.Check(t, files.Remove(events...))
	}
	partition, disk := blockdev.Node{Name: "sda2", Seq: 1}, blockdev.Node{Name: "sdb", Seq: 2}
	hide("a", "1.2 2", "sda2 sdb sdb1", partition, disk, blockdev.Node{Name: "sdc"})
	hide("a", "1.2 2", "", partition, disk)
	hide("b", "1.2 2 3", "sdc", blockdev.Node{Name: "sdc", Seq: 3})
	hide("a", "1.2 3", "sdb sdb1", partition)
}
