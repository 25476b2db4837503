//go:build root

package inventory_test

import (
	"context"
	"errors"
	"os"
	"slices"
	"sync"
	"testing"
	"time"

	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/sysfstree"
)

type updates <-chan inventory.Update

// watch returns once the first snapshot has been taken.
func watch(t testing.TB, inv *inventory.Inventory) updates {
	ch := make(chan inventory.Update)
	var watching sync.WaitGroup
	watching.Go(func() {
		err := inv.Watch(t.Context(), func(u inventory.Update) {
			select {
			case ch <- u:
			case <-t.Context().Done():
			}
		})
		if err != nil {
			t.Error(err)
		}
	})
	t.Cleanup(watching.Wait)
	updates(ch).until(t, "the first snapshot", func(inventory.Update) bool { return true })
	return ch
}

func (ch updates) until(t testing.TB, what string, done func(inventory.Update) bool) {
	t.Helper()
	for deadline := time.After(2 * time.Minute); ; {
		select {
		case u := <-ch:
			if done(u) {
				return
			}
		case <-deadline:
			t.Fatalf("never saw %s", what)
		}
	}
}

// size waits until the disk is reported as changed, with that size. 0 is gone.
func (ch updates) size(t testing.TB, id model.DiskID, size int64) {
	t.Helper()
	ch.until(t, "the change of "+string(id), func(u inventory.Update) bool {
		d, _ := u.Snapshot.Find(id)
		return d.SizeBytes == size && (size == 0 || u.Stale[id])
	})
}

func TestUeventsBringArrivalsResizesAndRemovalsWithoutAProbe(t *testing.T) {
	started := t.TempDir() + "/started"
	replaceWipefs(t, "touch "+started)
	ch := watch(t, inventory.New(inventory.Options{RescanPeriod: time.Hour}))
	disk := testbed.NewDisk(t, mib)
	id := model.DiskID("loop:" + disk.File)
	ch.size(t, id, mib)
	must(t, os.Truncate(disk.File, 2*mib))
	testbed.Command(t, "losetup", "--set-capacity", disk.Path)
	ch.size(t, id, 2*mib)
	disk.Detach(t)
	ch.size(t, id, 0)
	disk.Attach(t)
	ch.size(t, id, 2*mib)
	if _, err := os.Stat(started); err == nil {
		t.Error("watching probed a disk")
	}
}

func TestAnArrivalIsReportedAgainForLinksThatComeLater(t *testing.T) {
	ch := watch(t, inventory.New(inventory.Options{RescanPeriod: time.Hour}))
	disk := testbed.NewDisk(t, mib)
	ch.size(t, model.DiskID("loop:"+disk.File), mib)
	link := t.TempDir() + "/bay-1"
	must(t, os.Symlink(disk.Path, link))
	ch.until(t, "an update in which nothing has changed", func(u inventory.Update) bool {
		_, err := u.Snapshot.Lookup(link)
		return err == nil && !u.Stale[model.DiskID("loop:"+disk.File)]
	})
}

func TestRescansFindWhatNoUeventAnnounces(t *testing.T) {
	tree := sysfstree.New(t)
	tree.Virtio(spec{Name: "vda", Serial: "steady"})
	o := options(tree)
	o.RescanPeriod = 10 * time.Millisecond
	ch := watch(t, inventory.New(o))
	tree.Virtio(spec{Name: "vdb", Serial: "late", Bytes: mib})
	ch.size(t, "serial:late", mib)
	tree.Set("vdb", "size", "4096")
	ch.size(t, "serial:late", 2*mib)
	tree.Remove("vdb")
	ch.size(t, "serial:late", 0)
	tree.Virtio(spec{Name: "vdc", Serial: "late", Bytes: mib})
	ch.size(t, "serial:late", mib)
	ch.until(t, "an unchanged disk go stale", func(u inventory.Update) bool { return u.Stale["serial:steady"] })
}

func TestWatchFailsWithoutSysfs(t *testing.T) {
	err := inventory.New(inventory.Options{Sys: t.TempDir()}).Watch(context.Background(), func(inventory.Update) { t.Error("an update came") })
	if !errors.Is(err, os.ErrNotExist) {
		t.Errorf("got %v", err)
	}
}

func TestADiskIsFollowedToItsNewKernelName(t *testing.T) {
	a, b, inv := testbed.NewDisk(t, mib), testbed.NewDisk(t, mib), inventory.New(inventory.Options{})
	writeAt(t, a.Path, 0, []byte("data"))
	var old inventory.Disk
	// Another test may take a name while it is free.
	testbed.Eventually(t, func() error {
		old = lookup(t, inv, a.Path)
		a.Detach(t)
		b.Detach(t)
		b.Attach(t)
		a.Attach(t)
		if b.Path != old.Path {
			a.Detach(t)
			b.Detach(t)
			a.Attach(t)
			b.Attach(t)
			return errors.New("the names did not swap")
		}
		return nil
	})
	holdExclusively(t, b.Path) // so an attempt to claim it would say ErrBusy
	_, openErr := inv.Open(old)
	_, usersErr := inv.Users(t.Context(), old)
	for _, err := range []error{openErr, usersErr, inv.RemoveHolders(t.Context(), old)} {
		if !errors.Is(err, blockdev.ErrChanged) {
			t.Errorf("under its old name: %v", err)
		}
	}
	if v := inv.Probe(t.Context(), old); v.State != inventory.Unknown {
		t.Errorf("under its old name it is %+v", v)
	}
	now, err := scan(t, inv).Find(old.ID)
	must(t, err)
	if v := inv.Probe(t.Context(), now); now.Path != a.Path || v.Cause != inventory.UnrecognizedData {
		t.Errorf("found %s, which is %+v, want %s", now.Path, v, a.Path)
	}
}

func TestEveryPathOfADiskIsClaimed(t *testing.T) {
	disk, inv := testbed.NewDisk(t, mib), inventory.New(inventory.Options{})
	second := testbed.AttachLoop(t, disk.File, 0)
	d := lookup(t, inv, disk.Path)
	holdExclusively(t, second)
	if v := inv.Probe(t.Context(), d); v.Cause != inventory.InUse {
		t.Errorf("got %+v", v)
	}
	if usage, err := inv.Users(t.Context(), d); err != nil || len(usage.Processes) != 1 {
		t.Errorf("got users %v: %v", usage, err)
	}
}

// BenchmarkArrival times a disk from before losetup starts until Watch reports it.
func BenchmarkArrival(b *testing.B) {
	ch := watch(b, inventory.New(inventory.Options{RescanPeriod: time.Hour}))
	var times []time.Duration
	for b.Loop() {
		start := time.Now()
		disk := testbed.NewDisk(b, mib)
		ch.size(b, model.DiskID("loop:"+disk.File), mib)
		times = append(times, time.Since(start))
		disk.Detach(b)
	}
	slices.Sort(times)
	b.ReportMetric(times[len(times)*99/100].Seconds()*1000, "p99-ms")
}
