//go:build root

package storage_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/volumes"
	"berth.io/berth/internal/testbed"
)

const (
	pageBytes = 4096
	// pages is a prime, so the stride of pageOf visits them all.
	pages = 1531
)

func pageOf(serial uint64) int64 { return int64(serial*389%pages) * pageBytes }

func page(serial uint64) []byte {
	return bytes.Repeat(binary.BigEndian.AppendUint64(nil, serial), pageBytes/8)
}

// scribe writes numbered pages all over a file, as a database does, until it is stopped.
type scribe struct {
	written atomic.Uint64
	stop    func()
}

func startScribe(t *testing.T, path string) *scribe {
	f := must(os.Create(path))
	must(f.Write(make([]byte, pages*pageBytes)))
	var s scribe
	var stopped atomic.Bool
	var running sync.WaitGroup
	running.Go(func() {
		for serial := uint64(1); !stopped.Load(); serial++ {
			_, err := f.WriteAt(page(serial), pageOf(serial))
			if serial%4 == 0 {
				err = errors.Join(err, f.Sync())
			}
			if s.written.Store(serial); err != nil {
				t.Error(err)
				return
			}
		}
	})
	s.stop = sync.OnceFunc(func() { stopped.Store(true); running.Wait(); check(t, f.Close()) })
	t.Cleanup(s.stop)
	return &s
}

// wantOneMoment expects a scribe's file to be as it was after one of its writes, from least on.
func wantOneMoment(t *testing.T, path string, least uint64) {
	t.Helper()
	got, want, last := must(os.ReadFile(path)), make([]byte, pages*pageBytes), uint64(0)
	for at := 0; at < len(got); at += pageBytes {
		last = max(last, binary.BigEndian.Uint64(got[at:]))
	}
	for serial := max(last, pages) - pages + 1; serial <= last; serial++ {
		copy(want[pageOf(serial):], page(serial))
	}
	if last < least || !bytes.Equal(got, want) {
		t.Errorf("the copy ends with write %d, want %d or later; it has all that came before: %v", last, least, bytes.Equal(got, want))
	}
}

// untilTracked makes a volume, and has it copied under a scribe until a tracker has missed nothing. The kernel may skip one now and then.
func (n *node) untilTracked(d placement.Demand, copyIt func(try int, least uint64)) {
	t, log := n.t, filepath.Join(n.dir, "log")
	n.close()
	lines := must(os.Create(log))
	t.Cleanup(func() { check(t, lines.Close()) })
	n.config.Log = slog.New(slog.NewTextHandler(lines, nil))
	n.open()
	n.run()
	must(n.Volumes.Create(t.Context(), d))
	s := startScribe(t, n.mount(d.Name))
	defer s.stop()
	for try := range 4 {
		if copyIt(try, s.written.Load()); strings.Contains(string(must(os.ReadFile(log))), "rereads=0") {
			return
		}
	}
	t.Errorf("no copy could rely on its tracker:\n%s", must(os.ReadFile(log)))
}

func (n *node) snapshotsWhileWritten(d placement.Demand) {
	t := n.t
	var snapshot model.Volume
	n.untilTracked(d, func(try int, least uint64) {
		asked, restored := time.Now(), d
		snapshot = must(n.Volumes.Snapshot(t.Context(), model.SnapshotRequest{Name: fmt.Sprint("s", try), Source: d.Name}))
		if snapshot.SnapshotTime.Before(asked) || snapshot.SnapshotTime.After(time.Now()) {
			t.Errorf("a snapshot that was asked for at %v is of %v", asked, snapshot.SnapshotTime)
		}
		restored.Name = "restored"
		must(n.Volumes.Create(t.Context(), must(restored.From(snapshot.Origin()))))
		n.whileMounted(restored.Name, func(dir string) { wantOneMoment(t, filepath.Join(dir, "data"), least) })
		check(t, n.Volumes.Delete(t.Context(), restored.Name))
	})
	n.close()
	check(t, os.Remove(n.ledgerPath()))
	n.open()
	n.run()
	testbed.WantEqual(t, "the time that the snapshot's label gives", must(n.Volumes.Get(snapshot.Name)).SnapshotTime, snapshot.SnapshotTime)
}

func (n *node) whileMounted(name string, do func(dir string)) {
	v, dir := must(n.Volumes.Lock(n.t.Context(), name)), filepath.Join(n.dir, name)
	defer v.Unlock()
	check(n.t, v.Stage(n.t.Context(), volumes.Staging{Path: dir}))
	do(dir)
	check(n.t, errors.Join(unix.Unmount(dir, 0), v.Detach(n.t.Context())))
}

func TestAFileVolumeIsCopiedAsOfOneMomentWhileItIsWritten(t *testing.T) {
	for _, fsType := range []string{placement.Ext4, placement.XFS, placement.Btrfs} {
		t.Run(fsType, func(t *testing.T) {
			disk, directory := testbed.NewDisk(t, 3*units.Gi), t.TempDir()
			testbed.Command(t, "mkfs.ext4", "-q", disk.Path) // It has no reflinks.
			check(t, unix.Mount(disk.Path, directory, placement.Ext4, 0, ""))
			t.Cleanup(func() { check(t, unix.Unmount(directory, unix.MNT_DETACH)) })
			newNode(t, filePool("p", directory, "2Gi")).snapshotsWhileWritten(placement.Demand{Name: "v", Pool: "p", FSType: fsType, Bytes: 32 * units.Mi})
		})
	}
}
