package jobs

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"berth.io/berth/internal/model"
)

func check(t *testing.T, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Fatalf("got %v, want %v", err, want)
	}
}

func TestAJobThatFailsIsListedWithItsReasonAndTriedUntilItIsNotDue(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := New("node")
		defer r.Close()
		var busy, done atomic.Bool
		busy.Store(true)
		spec := Spec{Kind: model.JobWipe, Key: "a", Subject: "disk a", Due: func() bool { return !done.Load() }, Run: func(context.Context, Progress) error {
			if busy.Load() {
				return model.ErrInUse
			}
			done.Store(true)
			return nil
		}}
		job := r.Start(spec)
		if time.Sleep(time.Hour + time.Millisecond); r.Start(spec) != job {
			t.Error("the same work got a second job")
		}
		synctest.Wait()
		if list := r.List(); len(list) != 1 || list[0].State != model.JobRetrying || list[0].Reason != "in use" || list[0].Cancellable {
			t.Errorf("the jobs are %+v", list)
		}
		check(t, r.Cancel(t.Context(), ID(model.JobWipe, "a")), model.ErrInvalid)
		busy.Store(false)
		if check(t, job.Wait(t.Context()), nil); len(r.List()) > 0 || r.Start(spec) != nil {
			t.Errorf("it is still there: %+v", r.List())
		}
		check(t, r.Cancel(t.Context(), ID(model.JobWipe, "a")), model.ErrNotFound)
	})
}

func TestWorkThatIsRecordedAsAJobEndsIsNotLost(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := New("node")
		defer r.Close()
		var work, runs atomic.Int32
		var spec Spec
		spec = Spec{Kind: model.JobZero, Run: func(context.Context, Progress) error { work.Add(-1); runs.Add(1); return nil }, Due: func() bool {
			due := work.Load() > 0
			if !due && runs.Load() == 1 { // Just after the job has seen that there is none.
				work.Add(1)
				r.Start(spec)
			}
			return due
		}}
		work.Add(1)
		r.Start(spec)
		if synctest.Wait(); runs.Load() != 2 {
			t.Errorf("it ran %d times", runs.Load())
		}
	})
}

func TestTheRateIsRecentAndGivesTheTimeLeft(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := New("node")
		defer r.Close()
		r.Start(Spec{Kind: model.JobRead, Due: func() bool { return true }, Run: func(ctx context.Context, progress Progress) error {
			// It resumes at 1,000 bytes, and slows from 100 to 10 bytes a second after a minute.
			for second, done := 0, int64(1000); ctx.Err() == nil; second++ {
				progress(done, 10_000)
				if time.Sleep(time.Second); second < 60 {
					done += 90
				}
				done += 10
			}
			return ctx.Err()
		}})
		for _, want := range []struct {
			after, left time.Duration
			rate        int64
		}{{30 * time.Second, 61 * time.Second, 100}, {70 * time.Second, 261 * time.Second, 10}} {
			time.Sleep(want.after)
			if synctest.Wait(); r.List()[0].BytesPerSecond != want.rate || r.List()[0].TimeLeft() != want.left {
				t.Errorf("got %+v with %v left, want %+v", r.List()[0], r.List()[0].TimeLeft(), want)
			}
		}
	})
}

func TestCancellingAJobThatFinishesAllTheSameIsNoSuccess(t *testing.T) {
	r, began := New("node"), make(chan struct{})
	defer r.Close()
	r.Start(Spec{
		Kind: model.JobClone, Cancel: func(context.Context) error { return nil }, End: func(err error) error { return err },
		Run: func(ctx context.Context, _ Progress) error { close(began); <-ctx.Done(); return nil },
	})
	<-began
	check(t, r.Cancel(t.Context(), ID(model.JobClone, "")), model.ErrInvalid)
}

func TestNothingRunsAfterClose(t *testing.T) {
	r := New("node")
	r.Close()
	check(t, r.Start(Spec{Kind: model.JobClone}).Wait(t.Context()), context.Canceled)
}
