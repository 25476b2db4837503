//go:build vm

package storage_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/host/lvm2"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/volumes"
	"berth.io/berth/internal/testbed"
)

// poolOfKind returns a Pool that is file, thick, thin or whole, and has room for a few small volumes, or for one if it is whole.
func poolOfKind(t *testing.T, kind, name string) (p v1alpha1.Pool) {
	switch kind {
	case "file":
		p = filePool(name, t.TempDir(), "1Gi")
	case "whole":
		p = wholePool(name, v1alpha1.AfterUseWipe, testbed.NewDisk(t, diskBytes))
	case "thin":
		p = lvmPool("thin: {}", lvmDisks(t, 100)...)
	default:
		p = lvmPool("", lvmDisks(t, 100)...)
	}
	p.Name = name
	return p
}

func TestLVMVolumesAreCopiedToAndFromEveryKindOfPool(t *testing.T) {
	n := newNode(t, poolOfKind(t, "file", "p"), poolOfKind(t, "thick", "thick"), poolOfKind(t, "thin", "thin"), poolOfKind(t, "whole", "a"), poolOfKind(t, "whole", "b"))
	n.run()
	source := n.allocate("v", 16).Name
	n.stripe(source, 3)
	for i, pool := range []string{"thick", "a", "thin", "p", "thin", "b", "thick", "p"} {
		name := fmt.Sprint(pool, i)
		n.copyTo(source, name, pool)
		n.wantStriped(name, 3)
		source = name
	}
	must(n.Volumes.Snapshot(t.Context(), model.SnapshotRequest{Name: "s", Source: "a1", Pool: "thin"}))
	n.copyTo("s", "restored", "thin")
	n.wantStriped("restored", 3)
}

func TestLVMZeroesACopysExtentsThatHaveYetToBeRead(t *testing.T) {
	disks := lvmDisks(t, 2048)
	// A disk joins once a sample of it is zeros.
	stain := lvm2.HeaderBytes + 13*units.Mi + 700*units.Ki
	writeAt(t, disks[0].Path, stain)
	n := newNode(t, lvmPool("", disks...), poolOfKind(t, "file", "files"))
	must(n.Volumes.Create(t.Context(), placement.Demand{Name: "v", Pool: "files", FSType: placement.Ext4}))
	n.copyTo("v", "clone", "p")
	record := n.View().State.Volumes.Get("clone")
	if strings.Contains(string(must(os.ReadFile(must(n.View().Of(record).Locate(record))))), "precious") {
		t.Error("the clone has data that its source lacks")
	}
}

// poolMove moves the volume v to the pool "to", by the calls that a control plane makes.
type poolMove struct {
	*node
	volume   model.Volume
	receiver *volumes.Receiver
	sender   *volumes.Sender
}

const poolMoveID = "0123abcd"

func (m *poolMove) start() {
	m.receiver = must(m.Volumes.Transfers.Receive(m.t.Context(), m.volume.Destination(poolMoveID, "to"), m.volume.SizeBytes))
	m.sender = m.Volumes.Transfers.Send(volumes.Sending{ID: poolMoveID, Volume: "v", Move: true})
	m.sender.Steer(volumes.Wish{Target: m.receiver})
	m.reach(volumes.StageCaughtUp)
}

func (m *poolMove) reach(stage volumes.SendStage) {
	m.t.Helper()
	testbed.Eventually(m.t, func() error {
		if status := m.sender.Status(); status.Stage != stage {
			return fmt.Errorf("the move is %+v, want %s", status, stage)
		}
		return nil
	})
}

// data stages v, and returns the file or device that its pod writes to.
func (m *poolMove) data() string {
	if device := m.stageWithKey("v"); m.volume.FSType == "" {
		return device
	}
	return filepath.Join(m.dir, "v", "data")
}

// run moves v under a scribe, and calls between with the roles that its copies have after each step.
func (m *poolMove) run(between func(roles ...model.Role)) {
	t := m.t
	s := startScribe(t, m.data())
	m.start()
	if between != nil {
		between(model.Incoming)
		m.start()
	}
	caughtUp := s.written.Load()
	m.sender.Steer(volumes.Wish{Target: m.receiver, Cutover: true})
	testbed.Eventually(t, func() error {
		if s.written.Load() < caughtUp+100 {
			return errors.New("the scribe is held up")
		}
		return nil
	})
	testbed.WantEqual(t, "the stage while the pod runs", m.sender.Status().Stage, volumes.StageCaughtUp)
	s.stop()
	check(t, m.unstage("v"))
	m.reach(volumes.StageSent)
	sent := m.sender.Status()
	if sent.Slow != "" {
		t.Log("the last pass was slow:", sent.Slow)
	}
	if between != nil {
		between(model.Received, model.Sealed)
	}
	check(t, m.Volumes.Transfers.Commit(t.Context(), poolMoveID))
	if between != nil {
		between(model.Retired)
	}
	check(t, m.Volumes.Transfers.Release(poolMoveID, sent.Digest).Wait(t.Context()))
	if all := m.View().Records(); len(all) != 1 || all[0].Name != "v" || all[0].Pool != "to" || all[0].Epoch != 1 {
		t.Errorf("the volumes are %+v", all)
	}

	moved, head := must(os.Open(m.data())), filepath.Join(m.dir, "head")
	check(t, errors.Join(os.WriteFile(head, must(io.ReadAll(io.LimitReader(moved, pages*pageBytes))), 0o600), moved.Close()))
	wantOneMoment(t, head, s.written.Load())
	check(t, m.unstage("v"))
}

func newPoolMove(t *testing.T, from, to v1alpha1.Pool, d placement.Demand) *poolMove {
	n := newNode(t, from, to)
	n.run()
	d.Name, d.Pool = "v", from.Name
	return &poolMove{node: n, volume: must(n.Volumes.Create(t.Context(), d))}
}

func TestLVMAndEncryptedVolumesMoveWhileTheyAreWritten(t *testing.T) {
	for _, c := range []struct {
		from, to, fsType string
		encrypted        bool
	}{
		{"thick", "thin", "", false}, {"thin", "thick", "", false}, {"thick", "thick", placement.Ext4, false}, {"thin", "thin", placement.Ext4, false},
		{"thin", "file", "", true}, {"file", "thick", placement.Ext4, true},
	} {
		t.Run(fmt.Sprintf("%s to %s %s %v", c.from, c.to, c.fsType, c.encrypted), func(t *testing.T) {
			d := placement.Demand{Bytes: 48 * units.Mi, FSType: c.fsType, Encrypted: c.encrypted}
			newPoolMove(t, poolOfKind(t, c.from, "p"), poolOfKind(t, c.to, "to"), d).run(nil)
		})
	}
}

func TestLVMTagsKeepEachRoleOfAMoveWhenTheLedgerIsLost(t *testing.T) {
	d := placement.Demand{Bytes: 48 * units.Mi, FSType: placement.Ext4, Encrypted: true}
	m := newPoolMove(t, poolOfKind(t, "thick", "p"), poolOfKind(t, "thin", "to"), d)
	m.run(func(want ...model.Role) {
		m.reopenWithoutLedger()
		m.node.run()
		var roles []model.Role
		for _, v := range m.Volumes.Transfers.Copies() {
			roles = append(roles, v.Role)
			locked, err := m.Volumes.Lock(t.Context(), v.Name)
			if err == nil {
				err = locked.Stage(t.Context(), volumes.Staging{Path: filepath.Join(m.dir, "other"), Key: "key"})
				locked.Unlock()
			}
			if !errors.Is(err, model.ErrNotFound) && !errors.Is(err, model.ErrInUse) {
				t.Errorf("staging a copy that is %s gives %v", v.Role, err)
			}
		}
		if slices.Sort(roles); !slices.Equal(roles, want) || len(m.View().VolumeNames()) != 2 {
			t.Fatalf("the volumes are %+v, want the roles %v", m.View().Records(), want)
		}
	})
}

func TestLVMListsOnlyAThinVolumesBlocksAndKeepsNoSnapshotOfItsMetadata(t *testing.T) {
	disks := lvmDisks(t, 100)
	n := newNode(t, lvmPool("thin: {}", disks...))
	n.allocate("v", 16)
	n.stripe("v", 2)
	must(n.Volumes.Snapshot(t.Context(), model.SnapshotRequest{Name: "s", Source: "v"}))
	g := must(toolOn(disks).Report(t.Context()))[0]
	thinPool := strings.ReplaceAll(g.Name, "-", "--") + "-" + strings.ReplaceAll(logicalVolume(g, "v").ThinPool, "-", "--") + "-tpool"
	reserve := func() { testbed.Command(t, "dmsetup", "message", thinPool, "0", "reserve_metadata_snap") } // It fails while there is one.
	wantListed := func(want int64) {
		t.Helper()
		view := n.View()
		record := view.State.Volumes.Get("v")
		source := must(view.Set.Of(record).Open(t.Context(), record, blockdev.ReadOnly))
		defer source.Close()
		var got int64
		check(t, source.Extents(func(span blockdev.Span) { got += span.Length }))
		testbed.WantEqual(t, "the bytes that are listed", got, want)
	}

	reserve() // It lacks the next write, which is not flushed.
	testbed.Command(t, "dd", "if=/dev/urandom", "of="+n.stageLogical("v"), "bs=1M", "count=1", "seek=9", "oflag=direct")
	wantListed(3 * units.Mi)
	reserve()
	n.close()
	n.open()
	reserve()

	failing := t.TempDir()
	check(t, os.WriteFile(filepath.Join(failing, "thin_dump"), []byte("#!/bin/sh\nexit 1\n"), 0o755))
	t.Setenv("PATH", failing+":"+os.Getenv("PATH"))
	wantListed(16 * units.Mi)
	reserve()
}

func anonymousBytes() int64 {
	return units.Ki * must(strconv.ParseInt(string(regexp.MustCompile(`RssAnon:\s*(\d+)`).FindSubmatch(must(os.ReadFile("/proc/self/status")))[1]), 10, 64))
}

// One process is both ends of this move.
func TestLVMMovesAMostlyEmptyTebibyte(t *testing.T) {
	from, to := lvmPool("thin: {overcommit: 100}", lvmDisks(t, 11<<10)...), lvmPool("thin: {overcommit: 100}", lvmDisks(t, 11<<10)...)
	to.Name = "to"
	m := newPoolMove(t, from, to, placement.Demand{Bytes: units.Ti})
	const stride = 16 * units.Gi
	m.onRaw("v", func(device *os.File) {
		for at := stride - pageBytes; at < units.Ti; at += stride {
			must(device.WriteAt(page(uint64(at)), at))
		}
	})

	debug.FreeOSMemory()
	idle, start := anonymousBytes(), time.Now()
	peak := idle
	stop := testbed.Background(t, func(ctx context.Context) {
		async.Every(ctx, 50*time.Millisecond, func() { peak = max(peak, anonymousBytes()) })
	})
	m.run(nil)
	stop()
	t.Logf("the move read %s in %v, with at most %s of anonymous memory above the idle %s",
		units.Bytes(m.sender.Status().DoneBytes), time.Since(start).Round(time.Second), units.Bytes(peak-idle), units.Bytes(idle))

	m.onRaw("v", func(device *os.File) {
		for at, got := stride-pageBytes, make([]byte, pageBytes); at < units.Ti; at += stride {
			if must(device.ReadAt(got, at)); !slices.Equal(got, page(uint64(at))) {
				t.Errorf("the page at byte %d is lost", at)
			}
		}
	})
}
