package storage_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/jobs"
	"berth.io/berth/internal/testbed"
)

// stalled is a node whose copies each stop halfway until finish is closed. It has a volume v, and its snapshot s.
type stalled struct {
	*memoryNode
	reached chan string
	finish  chan struct{}
}

func newStalled(t *testing.T) stalled {
	n := stalled{newMemoryNode(t), make(chan string, 100), make(chan struct{})}
	must(n.volumes.Create(t.Context(), rawDemand("v", 8)))
	n.write("v", "precious")
	must(n.volumes.Snapshot(t.Context(), model.SnapshotRequest{Name: "s", Source: "v"}))
	n.pool.midway = func(ctx context.Context, name string) error {
		n.reached <- name
		select {
		case <-n.finish:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return n
}

func (n stalled) copyOf(source, name string) placement.Demand {
	return must(rawDemand(name, 8).From(must(n.volumes.Get(source)).Origin()))
}

// start asks for a copy, and returns where its result comes.
func (n stalled) start(ctx context.Context, source, name string) chan error {
	result, demand, manager := make(chan error, 1), n.copyOf(source, name), n.volumes
	go func() { _, err := manager.Create(ctx, demand); result <- err }()
	return result
}

func (n stalled) wantOnly(names ...string) {
	n.t.Helper()
	if got := n.view().VolumeNames(); !slices.Equal(got, names) || len(n.jobs.List()) > 0 {
		n.t.Errorf("the volumes are %v, want %v; the jobs are %v", got, names, n.jobs.List())
	}
}

func TestRestoresRunSideBySideAndStallNoOtherVolume(t *testing.T) {
	n := newStalled(t)
	var results []chan error
	for i := range jobs.PerKind {
		results = append(results, n.start(t.Context(), "s", fmt.Sprint("r", i)))
		<-n.reached
	}
	results = append(results, n.start(t.Context(), "s", "last"))
	testbed.Eventually(t, func() error {
		if list := n.jobs.List(); len(list) <= jobs.PerKind {
			return fmt.Errorf("the jobs are %v", list)
		}
		return nil
	})
	list := n.jobs.List()
	if first, last := list[0], list[jobs.PerKind]; first.Kind != model.JobRestore || first.Subject != "claim ns/r0" || first.State != model.JobRunning ||
		first.DoneBytes != 4*units.Mi || first.TotalBytes != 8*units.Mi || last.State != model.JobQueued {
		t.Errorf("the first job is %+v, and the last %+v", first, last)
	}

	n.write(n.create("other").Name, "meanwhile")
	n.write("v", "changed")
	must(n.volumes.Expand(t.Context(), "v", 16*units.Mi, 0))
	check(t, n.volumes.Delete(t.Context(), "other"))
	wantError(t, n.volumes.Delete(t.Context(), "s"), model.ErrInUse)

	close(n.finish)
	for _, result := range results {
		check(t, <-result)
	}
	n.wantHolds("last", "precious", 8)
}

func TestOnlyTheUseOfALiveSourceWaitsForItsCopy(t *testing.T) {
	n := newStalled(t)
	result := n.start(t.Context(), "v", "clone")
	<-n.reached
	second := n.start(t.Context(), "v", "second")
	testbed.Eventually(t, func() error {
		if list := n.jobs.List(); len(list) != 2 || list[0].State != model.JobRunning || list[1].State != model.JobQueued {
			return fmt.Errorf("the jobs are %+v", list)
		}
		return nil
	})
	impatient, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
	defer cancel()
	_, err := n.volumes.Lock(impatient, "v")
	wantError(t, err, context.DeadlineExceeded)
	_, err = n.volumes.Expand(t.Context(), "v", 16*units.Mi, 0)
	wantError(t, err, model.ErrInUse)
	wantError(t, n.volumes.Delete(t.Context(), "v"), model.ErrInUse)
	check(t, n.volumes.Rebind(t.Context(), "v", model.Binding{Namespace: "ns", Name: "renamed"}))
	close(n.finish)
	check(t, errors.Join(<-result, <-second))
	n.wantHolds("clone", "precious", 8)
}

func TestASnapshotThatWaitsKeepsItsSourceFromGrowingAndHasTheTimeOfItsData(t *testing.T) {
	n := newStalled(t)
	request := model.SnapshotRequest{Name: "later", Source: "v"}
	must(n.volumes.Reserve(t.Context(), []placement.Demand{request.Demand(must(n.volumes.Get("v")).Origin())}))
	_, err := n.volumes.Expand(t.Context(), "v", 16*units.Mi, 0)
	wantError(t, err, model.ErrInUse)
	n.write("v", "meanwhile")
	written := time.Now()
	close(n.finish)
	if taken := must(n.volumes.Snapshot(t.Context(), request)).SnapshotTime; taken.Before(written) {
		t.Errorf("its time is %v, and it holds what was written until %v", taken, written)
	}
}

func TestACopyOutlivesItsCallerWhoJoinsItAgain(t *testing.T) {
	n := newStalled(t)
	ctx, giveUp := context.WithCancel(t.Context())
	first := n.start(ctx, "s", "r")
	<-n.reached
	giveUp()
	wantError(t, <-first, context.Canceled)
	second := n.start(t.Context(), "s", "r")
	close(n.finish)
	if check(t, <-second); len(n.reached) > 0 {
		t.Error("it was copied twice")
	}
	n.wantHolds("r", "precious", 8)
}

func TestACancelledCopyIsUndoneAndStaysCancelledUntilItIsDeleted(t *testing.T) {
	n := newStalled(t)
	before, result := n.free(), n.start(t.Context(), "v", "clone")
	<-n.reached
	check(t, n.jobs.Cancel(t.Context(), n.jobs.List()[0].ID))
	wantError(t, <-result, model.ErrCancelled)
	wantError(t, <-n.start(t.Context(), "v", "clone"), model.ErrCancelled)
	_, err := n.volumes.Reserve(t.Context(), []placement.Demand{n.copyOf("v", "clone")})
	wantError(t, err, model.ErrCancelled)
	if n.wantOnly("s", "v"); n.free() != before {
		t.Errorf("%d of %d bytes are free", n.free(), before)
	}
	close(n.finish)
	check(t, errors.Join(n.volumes.Delete(t.Context(), "clone"), <-n.start(t.Context(), "v", "clone")))
}

func TestDeletingAnUnfinishedCopyCancelsIt(t *testing.T) {
	n := newStalled(t)
	result := n.start(t.Context(), "s", "r")
	<-n.reached
	check(t, n.volumes.Delete(t.Context(), "r"))
	wantError(t, <-result, model.ErrCancelled)
	n.wantOnly("s", "v")
}

func TestAStopWaitsForNoCopyAndNoneGoesOnByItself(t *testing.T) {
	n := newStalled(t)
	result := n.start(t.Context(), "v", "clone")
	<-n.reached
	must(n.volumes.Reserve(t.Context(), []placement.Demand{n.copyOf("v", "never-begun")}))
	n.restart(false)
	wantError(t, <-result, context.Canceled)
	n.wantOnly("s", "v")
}
