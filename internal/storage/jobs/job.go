package jobs

import (
	"context"
	"time"

	"berth.io/berth/internal/model"
)

// Job is one that has been started.
type Job struct {
	spec   Spec
	slots  chan struct{}
	cancel context.CancelCauseFunc
	// err is the result, once done is closed.
	done chan struct{}
	err  error

	// renewed says that it was started again since it last asked whether it is Due.
	renewed bool
	status  model.Job
	// The rate is taken since older, which newer replaces once that is a ratePeriod old.
	older, newer sample
}

type sample struct {
	at    time.Time
	bytes int64
}

// Wait returns the job's result. If ctx ends first, the job goes on.
func (j *Job) Wait(ctx context.Context) error {
	select {
	case <-j.done:
		return j.err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Stop ends the context of the job's Run with model.ErrCancelled.
func (j *Job) Stop() {
	if j.cancel != nil {
		j.cancel(model.ErrCancelled)
	}
}

func (j *Job) advance(now time.Time, done, total int64) {
	switch next := (sample{now, done}); {
	case j.newer.at.IsZero() || done < j.status.DoneBytes:
		j.older, j.newer = next, next
	case now.Sub(j.newer.at) >= ratePeriod:
		j.older, j.newer = j.newer, next
	}
	j.status.State, j.status.Reason, j.status.DoneBytes, j.status.TotalBytes = model.JobRunning, "", done, total
}

// at returns the job's status, with a rate that falls while it makes no progress.
func (j *Job) at(now time.Time) model.Job {
	status := j.status
	if elapsed := now.Sub(j.older.at).Seconds(); !j.older.at.IsZero() && elapsed > 0 && status.State == model.JobRunning {
		status.BytesPerSecond = int64(float64(status.DoneBytes-j.older.bytes) / elapsed)
	}
	return status
}
