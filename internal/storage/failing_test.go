//go:build root

package storage_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/diskhealth/smart"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/sysfstree"
)

// fail makes a disk fail writes to path until the running node has noticed.
func (n *node) fail(d *testbed.Disk, path string) {
	n.t.Helper()
	testbed.Eventually(n.t, func() error {
		if n.disk(d).Failing != "" {
			return nil
		}
		d.FailWrite(n.t, path)
		return errors.New("the disk is not failing")
	})
}

// recover restarts the node as if a day had passed since the last I/O error.
func (n *node) recover() {
	n.close()
	path := filepath.Join(n.config.Root, "storage", "failing.json")
	check(n.t, os.WriteFile(path, regexp.MustCompile(`"until": "\d+`).ReplaceAll(must(os.ReadFile(path)), []byte(`"until": "2001`)), 0o600))
	n.open()
}

func TestADiskWithIOErrorsTakesNothingNewAndKeepsItsHolder(t *testing.T) {
	held, spare := testbed.NewDisk(t, diskBytes), testbed.NewDisk(t, diskBytes)
	n := newNode(t, wholePool("p", v1alpha1.AfterUseKeep, held, spare))
	n.start("pod", held)
	n.run()
	n.fail(held, held.Path)
	n.fail(spare, spare.Path)
	n.close()
	n.open()

	_, err := n.Volumes.Create(t.Context(), demand("v"))
	wantMisfit(t, err)
	wantError(t, n.Pods.Reserve(t.Context(), plugin, "p", ids(spare)), model.ErrUnavailable)
	check(t, n.Pods.Bind(t.Context(), "pod", "p", ids(held)))
	if n.disk(spare).State != model.DiskFailing || n.disk(held).State != model.DiskHeld || len(n.findings()) != 2 || len(n.View().Offers(plugin)) != 1 {
		t.Errorf("the disks are %+v, and check finds %v", n.View().Known(), n.findings())
	}
	n.end("pod")
	n.wantRefused("next", held, model.ErrUnavailable)

	n.recover()
	must(n.Volumes.Create(t.Context(), demand("v")))
}

func TestAFilePoolOnAFailingDiskTakesNoVolumeAndNamesThoseItHas(t *testing.T) {
	disk, dir := testbed.NewDisk(t, 256*units.Mi), t.TempDir()
	testbed.Command(t, "mkfs.ext4", "-q", "-b4096", "-O", "^has_journal", "-e", "continue", disk.Path)
	testbed.Command(t, "mount", "-o", "noatime", disk.Path, dir)
	t.Cleanup(func() { testbed.Command(t, "umount", dir) })
	n := newNode(t, filePool("p", filepath.Join(dir, "pool"), ""))
	must(n.Volumes.Create(t.Context(), demand("old")))
	check(t, os.WriteFile(filepath.Join(dir, "file"), make([]byte, 4096), 0o600))
	testbed.Command(t, "sync", "-f", dir)
	n.run()
	n.fail(disk, filepath.Join(dir, "file"))

	_, err := n.Volumes.Create(t.Context(), demand("new"))
	wantMisfit(t, err)
	risks, ailments := n.View().Risks(), must(n.View().Health("old"))
	if len(risks) != 1 || !slices.Equal(risks[0].Volumes, []string{"old"}) || len(ailments) != 1 || ailments[0].Reason != "DiskFailing" {
		t.Errorf("the risks are %+v, and the volume has %+v", risks, ailments)
	}
	n.recover()
}

func TestAFillingFilesystemRefusesNewVolumesWhileOldOnesCanStillBeFilled(t *testing.T) {
	disk, dir := testbed.NewDisk(t, 512*units.Mi), t.TempDir()
	testbed.Command(t, "mkfs.ext4", "-q", "-m0", disk.Path)
	testbed.Command(t, "mount", disk.Path, dir)
	t.Cleanup(func() { testbed.Command(t, "umount", dir) })
	n := newNode(t, filePool("p", filepath.Join(dir, "pool"), ""))
	must(n.Volumes.Create(t.Context(), placement.Demand{Name: "old", Pool: "p", Bytes: diskBytes}))
	if risks := n.View().Risks(); len(risks) > 0 {
		t.Errorf("an empty filesystem has the risks %+v", risks)
	}

	hog := filepath.Join(dir, "logs")
	testbed.Command(t, "fallocate", "-l", fmt.Sprint(n.Capacity().Pools[0].FilesystemBytes+24*units.Mi), hog)
	_, err := n.Volumes.Create(t.Context(), demand("new"))
	wantMisfit(t, err)
	if risks := n.View().Risks(); len(risks) != 1 || risks[0].Cause != model.CauseFilesystemFilling || !slices.Equal(risks[0].Volumes, []string{"old"}) {
		t.Errorf("the risks are %+v", risks)
	}
	testbed.Command(t, "dd", "if=/dev/urandom", "of="+filepath.Join(dir, "pool", "old.img"), "bs=1M", "count=16", "conv=notrunc,fsync")

	check(t, os.Remove(hog))
	testbed.Command(t, "sync", "-f", dir)
	must(n.Volumes.Create(t.Context(), demand("new")))
}

// drives stands in for smartctl.
type drives struct {
	sync.Mutex
	asked   map[string]smart.Drive
	failure string
	err     error
}

func (d *drives) read(_ context.Context, drive smart.Drive) (smart.Report, error) {
	d.Lock()
	defer d.Unlock()
	d.asked[filepath.Base(drive.Path)] = drive
	return smart.Report{Failure: d.failure}, d.err
}

func TestSMARTCondemnsADiskUntilItAnswersWellAndSparesSleepersAndStrangers(t *testing.T) {
	tree := sysfstree.New(t)
	tree.SATA(sysfstree.Disk{Name: "sda", Serial: "stranger", Port: 0})
	tree.SATA(sysfstree.Disk{Name: "sdb", Serial: "suspended", Port: 1})
	tree.SATA(sysfstree.Disk{Name: "sdc", Serial: "awake", Port: 2, Rotational: true})
	check(t, os.MkdirAll(tree.Attribute("sdb", "device/power"), 0o700))
	tree.Set("sdb", "device/power/runtime_status", "suspended")
	tree.Set("sdc", "device/vendor", "ATA     ")
	pool := wholePool("p", v1alpha1.AfterUseWipe)
	pool.Spec.Disks.Paths = []string{filepath.Join(tree.Dev, "sd[bc]")}
	n := newNode(t)
	// play restarts the node with drives that answer so, and waits until that many disks are free.
	play := func(d *drives, free int) {
		t.Helper()
		n.close()
		d.asked = map[string]smart.Drive{}
		n.config.Inventory = inventory.New(inventory.Options{
			Sys: tree.Sys, Dev: tree.Dev, Proc: tree.Proc, SMART: d.read,
			Inspect: func(context.Context, inventory.Disk) inventory.Verdict {
				return inventory.Verdict{State: inventory.Free}
			},
		})
		n.open()
		n.setPools(pool)
		n.run()
		testbed.Eventually(t, func() error {
			d.Lock()
			defer d.Unlock()
			if asked := d.asked["sdc"]; len(d.asked) != 1 || asked.Protocol != smart.ATA || !asked.Spins || len(n.Capacity().Pools[0].Disks) != free {
				return fmt.Errorf("%+v were asked, and the disks are %+v", d.asked, n.View().Known())
			}
			return nil
		})
	}
	play(&drives{failure: "it is worn out"}, 1)
	play(&drives{err: smart.ErrAsleep}, 1)
	play(&drives{}, 2)
}

func TestErrorsCountAgainstAMultipathDiskButNotThoseOfOnePath(t *testing.T) {
	tree := sysfstree.New(t)
	tree.NVMeSubsystem(sysfstree.Disk{Name: "nvme0n1", WWID: "eui.1"}, "pcie", "pcie")
	for i, paths := range [][]string{{"sda", "sdb"}, {"sdc", "sdd"}} {
		for slot, name := range paths {
			tree.SAS(sysfstree.Disk{Name: name, WWID: fmt.Sprint("naa.5", i), Slot: slot + 1, Port: i})
		}
		tree.Mapper(fmt.Sprint("dm-", i), fmt.Sprint("mpath", i), fmt.Sprint("mpath-35", i), paths...)
	}
	// A pipe stands in for the kernel's log, of which each read gives one record.
	check(t, unix.Mkfifo(tree.Dev+"/kmsg", 0o600))
	log := must(os.OpenFile(tree.Dev+"/kmsg", os.O_RDWR, 0))
	defer log.Close()
	n, pool := simulatedNode(t, tree, blank), everyDisk()
	pool.Spec.Disks.Paths = []string{"/dev/dm-*", "/dev/nvme0n1"}
	n.setPools(pool)
	n.run()
	// What the first read finds is from before berth started. The bookmark follows that read.
	testbed.Eventually(t, func() error { _, err := os.Stat(n.config.Root + "/storage/kernel-log.json"); return err })
	for _, device := range []string{"sda", "sdb", "nvme0c1n1", "dm-1"} {
		must(fmt.Fprintf(log, "3,1,1,-;I/O error, dev %s, sector 8 op 0x1:(WRITE) flags 0x0\n", device))
		testbed.Eventually(t, func() error {
			if unread := must(unix.IoctlGetInt(int(log.Fd()), unix.TIOCINQ)); unread > 0 {
				return errors.New("the log has not been read")
			}
			return nil
		})
	}
	testbed.Eventually(t, func() error {
		for _, d := range n.View().Known() {
			if (d.Failing == "") != (d.ID == "wwid:naa.50") {
				return fmt.Errorf("the disk is %+v", d)
			}
		}
		return nil
	})
	n.recover()
}
