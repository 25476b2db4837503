//go:build root

package storage_test

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/jobs"
	"berth.io/berth/internal/storage/volumes"
	"berth.io/berth/internal/testbed"
)

func groupOf(prefix string, sources ...string) (requests []model.SnapshotRequest) {
	for _, source := range sources {
		requests = append(requests, model.SnapshotRequest{Name: prefix + source, Source: source})
	}
	return requests
}

// directoryOn returns the root of a new filesystem. ext4 has no reflinks, and XFS has.
func directoryOn(t *testing.T, fsType string) string {
	disk, directory := testbed.NewDisk(t, 3*units.Gi), t.TempDir()
	testbed.Command(t, "mkfs."+fsType, "-q", disk.Path)
	check(t, unix.Mount(disk.Path, directory, fsType, 0, ""))
	t.Cleanup(func() { check(t, unix.Unmount(directory, unix.MNT_DETACH)) })
	return directory
}

// startRelay writes each serial number to every file in turn, and syncs each before the next.
func startRelay(t *testing.T, paths []string) *scribe {
	var files []*os.File
	for _, path := range paths {
		files = append(files, must(os.Create(path)))
	}
	var s scribe
	round := func() (err error) {
		for _, f := range files {
			_, failure := f.WriteAt(page(s.written.Load()+1), 0)
			err = errors.Join(err, failure, f.Sync())
		}
		s.written.Add(1)
		return err
	}
	check(t, round())
	var stopped atomic.Bool
	var running sync.WaitGroup
	running.Go(func() {
		for !stopped.Load() {
			if err := round(); err != nil {
				t.Error(err)
				return
			}
		}
	})
	s.stop = sync.OnceFunc(func() {
		stopped.Store(true)
		running.Wait()
		for _, f := range files {
			check(t, f.Close())
		}
	})
	t.Cleanup(s.stop)
	return &s
}

// awaitRound shows that no volume is frozen, and returns a serial number that all have.
func (s *scribe) awaitRound(t *testing.T) uint64 {
	from := s.written.Load()
	testbed.Eventually(t, func() error {
		if s.written.Load() < from+2 {
			return errors.New("the writer is held")
		}
		return nil
	})
	return from + 2
}

// snapshotsTogetherWhileWritten expects every group to show one point in a relay through the demands' volumes.
func (n *node) snapshotsTogetherWhileWritten(rounds int, demands ...placement.Demand) {
	t := n.t
	var names, paths []string
	for _, d := range demands {
		must(n.Volumes.Create(t.Context(), d))
		names, paths = append(names, d.Name), append(paths, n.mount(d.Name))
	}
	relay := startRelay(t, paths)
	defer relay.stop()
	for round := range rounds {
		var least, most uint64
		requests := groupOf(fmt.Sprint("s", round), names...)
		taken := must(n.Volumes.SnapshotTogether(t.Context(), requests,
			func(context.Context) error { least = relay.awaitRound(t); return nil }, func() { most = relay.awaitRound(t) }))
		var serials []uint64
		for i, snapshot := range taken {
			restored := demands[i]
			restored.Name = "restored"
			must(n.Volumes.Create(t.Context(), must(restored.From(snapshot.Origin()))))
			n.whileMounted(restored.Name, func(dir string) {
				serials = append(serials, binary.BigEndian.Uint64(must(os.ReadFile(filepath.Join(dir, "data")))))
			})
			check(t, n.Volumes.Delete(t.Context(), restored.Name))
		}
		first, last := serials[0], serials[len(serials)-1]
		if slices.Reverse(serials); !slices.IsSorted(serials) || first > last+1 || last < least || first > most || least == 0 {
			t.Errorf("from the last volume to the first, the snapshots have the writes %v; the hooks saw %d and %d", serials, least, most)
		}
		again := must(n.Volumes.SnapshotTogether(t.Context(), requests, func(context.Context) error { return errors.New("it is taken again") }, nil))
		testbed.WantEqual(t, "the group that is asked for again", again, taken)
	}
	n.wantSound()
}

func TestVolumesAreSnapshottedAtOneMomentWhileTheyAreWritten(t *testing.T) {
	n := newNode(t, filePool("copied", directoryOn(t, placement.Ext4), "2Gi"), filePool("linked", directoryOn(t, placement.XFS), "2Gi"))
	n.snapshotsTogetherWhileWritten(3,
		placement.Demand{Name: "a", Pool: "copied", FSType: placement.Ext4, Bytes: 32 * units.Mi},
		placement.Demand{Name: "b", Pool: "linked", FSType: placement.Ext4, Bytes: 32 * units.Mi},
		placement.Demand{Name: "c", Pool: "copied", FSType: placement.Btrfs, Bytes: 32 * units.Mi},
		placement.Demand{Name: "d", Pool: "linked", FSType: placement.Ext4, Bytes: 32 * units.Mi})
}

func TestAGroupThatFailsLeavesNoSnapshotAndNothingFrozen(t *testing.T) {
	n := newNode(t, filePool("p", directoryOn(t, placement.XFS), "2Gi"))
	must(n.Volumes.Create(t.Context(), demand("a")))
	must(n.Volumes.Create(t.Context(), demand("b")))
	must(n.Volumes.Create(t.Context(), rawDemand("raw", 8)))
	relay := startRelay(t, []string{n.mount("a"), n.mount("b")})
	defer relay.stop()
	wantFailure := func(ctx context.Context, want error, wantAfter int, requests []model.SnapshotRequest, before func(context.Context) error) {
		t.Helper()
		after := 0
		_, err := n.Volumes.SnapshotTogether(ctx, requests, before, func() { after++ })
		wantError(t, err, want)
		testbed.WantEqual(t, "the calls of after", after, wantAfter)
		testbed.WantEqual(t, "the volumes", n.View().VolumeNames(), []string{"a", "b", "raw"})
		relay.awaitRound(t)
	}
	refusal, both := errors.New("the hook has failed"), groupOf("s", "a", "b")
	wantFailure(t.Context(), refusal, 1, both, func(context.Context) error { return refusal })
	ctx, cancel := context.WithCancel(t.Context())
	wantFailure(ctx, context.Canceled, 1, both, func(context.Context) error { cancel(); return nil })
	wantFailure(t.Context(), model.ErrInvalid, 0, nil, nil)
	wantFailure(t.Context(), model.ErrInvalid, 0, groupOf("s", "a", "a"), nil)
	wantFailure(t.Context(), model.ErrNotFound, 0, groupOf("s", "a", "absent"), nil)

	var deleting sync.WaitGroup
	wantFailure(t.Context(), model.ErrCancelled, 1, both, func(ctx context.Context) error {
		deleting.Go(func() { check(t, n.Volumes.Delete(t.Context(), "sb")) })
		<-ctx.Done()
		return nil
	})
	deleting.Wait()

	raw := must(n.Volumes.Lock(t.Context(), "raw"))
	check(t, raw.Stage(t.Context(), volumes.Staging{}))
	raw.Unlock()
	wantFailure(t.Context(), model.ErrInUse, 0, groupOf("s", "a", "raw"), nil)
	must(n.Volumes.SnapshotTogether(t.Context(), groupOf("s", "raw"), nil, nil))
	raw = must(n.Volumes.Lock(t.Context(), "raw"))
	check(t, raw.Detach(t.Context()))
	raw.Unlock()

	for _, r := range both {
		_, err := n.Volumes.SnapshotTogether(t.Context(), append(groupOf("s", "raw"), r), nil, nil)
		wantError(t, err, model.ErrConflict)
		must(n.Volumes.Snapshot(t.Context(), r))
	}
	_, err := n.Volumes.SnapshotTogether(t.Context(), both, nil, nil)
	wantError(t, err, model.ErrConflict)
}

func TestAGroupMayHaveMoreMembersThanJobsRunAtOnce(t *testing.T) {
	n := newMemoryNode(t)
	var names []string
	for i := range jobs.PerKind + 1 {
		names = append(names, n.create(fmt.Sprint("v", i)).Name)
	}
	testbed.WantEqual(t, "the snapshots", len(must(n.volumes.SnapshotTogether(t.Context(), groupOf("s", names...), nil, nil))), len(names))
}

func TestAKilledGroupIsAllThereOrAllGone(t *testing.T) {
	for point, want := range map[failpoint.Point][]string{
		failpoint.CreateReserved: {"a", "b"}, failpoint.CopyThawed: {"a", "b"}, failpoint.CreateLabelled: {"a", "b"}, failpoint.CreateMade: {"a", "b"},
		failpoint.CreateCommitted: {"a", "b", "sa", "sb"},
	} {
		t.Run(string(point), func(t *testing.T) {
			n := newNode(t, filePool("p", t.TempDir(), "1Gi"))
			must(n.Volumes.Create(t.Context(), demand("a")))
			must(n.Volumes.Create(t.Context(), demand("b")))
			n.crash(point, "group", "a", "b")
			n.open()
			testbed.WantEqual(t, "the volumes", n.View().VolumeNames(), want)
			testbed.WantEqual(t, "the images and labels", len(filesIn(n.poolDir())), 2*len(want))
			must(n.Volumes.SnapshotTogether(t.Context(), groupOf("s", "a", "b"), nil, nil))
		})
	}
}
