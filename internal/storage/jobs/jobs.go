// Package jobs runs a node's long work in the background, a bounded number at a time, and
// says how far it has come. It stores nothing: a job's durable record is the ledger's record
// of the volume or disk that it works on, from which its owner starts it again after a restart.
package jobs

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/model"
)

const (
	// PerKind is how many jobs of one kind run at once. No kind waits for another.
	PerKind = 8
	// A job that fails while it is Due is tried again at doubling intervals between these.
	firstRetry = 50 * time.Millisecond
	lastRetry  = 5 * time.Second
	// ratePeriod is the least time over which a rate is taken, once a job is that old.
	ratePeriod = 10 * time.Second
)

// Progress tells a job's runner how far it has come. Until its first call, the job counts as waiting.
type Progress func(doneBytes, totalBytes int64)

// Spec describes a job.
type Spec struct {
	Kind model.JobKind
	// Key tells it from the others of its kind.
	Key     string
	Subject string
	// Run does the work, or the next part of it. It holds no lock for long, and returns soon after ctx ends.
	Run func(ctx context.Context, progress Progress) error
	// Due, if set, says whether there is work, and Run is called for as long as there is.
	Due func() bool
	// Unbounded says that it waits for no turn, since it may itself be waiting for others of its kind.
	Unbounded bool
	// LastRetry, if set, replaces the longest pause between tries.
	LastRetry time.Duration
	// Cancel records durably that the work is not wanted. The job then ends when it is no longer
	// Due, or without a Due, as Run's context ends with model.ErrCancelled. If nil, the job cannot be cancelled.
	Cancel func(ctx context.Context) error
	// End is for a job with no Due. It gets the error of its one Run, or of not running. It returns the job's result.
	End func(err error) error
}

// ID returns the name of a job.
func ID(kind model.JobKind, key string) string {
	return fmt.Sprintf("%s-%.4x", strings.ToLower(string(kind)), sha256.Sum256([]byte(key)))
}

// Runner runs one node's jobs. It is safe for concurrent use.
type Runner struct {
	node  string
	life  context.Context
	stop  context.CancelFunc
	tasks sync.WaitGroup

	// mu guards these and each job's progress. Nothing is called under it.
	mu    sync.Mutex
	jobs  map[identity]*Job
	slots map[model.JobKind]chan struct{}
}

type identity struct {
	kind model.JobKind
	key  string
}

// New returns the Runner of a node. Close ends it.
func New(node string) *Runner {
	r := &Runner{node: node, jobs: map[identity]*Job{}, slots: map[model.JobKind]chan struct{}{}}
	r.life, r.stop = context.WithCancel(context.Background())
	return r
}

// Start starts a job, or returns the one of that kind and key that is under way. It returns nil
// if the job is not Due. After Close, the job ends at once, and nothing of its Spec is called.
func (r *Runner) Start(spec Spec) *Job {
	if spec.Due != nil && !spec.Due() {
		return nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if j := r.jobs[identity{spec.Kind, spec.Key}]; j != nil {
		j.renewed = spec.Due != nil
		return j
	}
	j := &Job{spec: spec, done: make(chan struct{}), status: model.Job{
		ID: ID(spec.Kind, spec.Key), Kind: spec.Kind, Node: r.node, Subject: spec.Subject,
		State: model.JobQueued, Started: time.Now().UTC(), Cancellable: spec.Cancel != nil,
	}}
	if j.err = r.life.Err(); j.err != nil {
		close(j.done)
		return j
	}
	if r.slots[spec.Kind] == nil {
		r.slots[spec.Kind] = make(chan struct{}, PerKind)
	}
	ctx, cancel := context.WithCancelCause(r.life)
	j.cancel, j.slots, r.jobs[identity{spec.Kind, spec.Key}] = cancel, r.slots[spec.Kind], j
	if spec.Unbounded {
		j.slots = make(chan struct{}, 1)
	}
	r.tasks.Go(func() { defer cancel(nil); r.run(ctx, j) })
	return j
}

// Find returns the job of that kind and key that is under way, or nil.
func (r *Runner) Find(kind model.JobKind, key string) *Job {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.jobs[identity{kind, key}]
}

func (r *Runner) run(ctx context.Context, j *Job) {
	defer close(j.done)
	if j.spec.Due == nil {
		j.err = j.spec.End(r.attempt(ctx, j))
	}
	for pause := firstRetry; r.goesOn(ctx, j); {
		if j.err = r.attempt(ctx, j); j.err == nil || !j.spec.Due() {
			pause = firstRetry
			continue
		}
		r.edit(func() { j.status.State, j.status.Reason = model.JobRetrying, j.err.Error() })
		_ = async.Sleep(ctx, pause) // goesOn sees that ctx has ended.
		pause = min(2*pause, cmp.Or(j.spec.LastRetry, lastRetry))
	}
}

// goesOn says whether the job is Due, and otherwise unlists it. Work that is recorded just now renews it, or starts another.
func (r *Runner) goesOn(ctx context.Context, j *Job) bool {
	for ended := false; !ended; {
		if j.spec.Due != nil && ctx.Err() == nil && j.spec.Due() {
			return true
		}
		r.edit(func() {
			if ended, j.renewed = !j.renewed, false; ended {
				delete(r.jobs, identity{j.spec.Kind, j.spec.Key})
			}
		})
	}
	return false
}

func (r *Runner) attempt(ctx context.Context, j *Job) error {
	select {
	case j.slots <- struct{}{}:
		defer func() { <-j.slots }()
	case <-ctx.Done():
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	err := j.spec.Run(ctx, func(done, total int64) { r.edit(func() { j.advance(time.Now(), done, total) }) })
	switch {
	case err == nil || ctx.Err() == nil:
		return err
	case errors.Is(ctx.Err(), err): // It says no more than that.
		return context.Cause(ctx)
	}
	return errors.Join(context.Cause(ctx), err)
}

func (r *Runner) edit(do func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	do()
}

// List returns the jobs that have not ended, the oldest first.
func (r *Runner) List() []model.Job {
	r.mu.Lock()
	defer r.mu.Unlock()
	list := []model.Job{}
	for _, j := range r.jobs {
		list = append(list, j.at(time.Now()))
	}
	slices.SortFunc(list, func(a, b model.Job) int { return cmp.Or(a.Started.Compare(b.Started), cmp.Compare(a.ID, b.ID)) })
	return list
}

// Cancel ends a job that can safely end, and returns once what it had done is undone, or for a drain
// once it takes no new step. It fails with model.ErrNotFound, or with model.ErrInvalid if the job must go on.
func (r *Runner) Cancel(ctx context.Context, id string) error {
	var j *Job
	r.edit(func() {
		for _, candidate := range r.jobs {
			if candidate.status.ID == id {
				j = candidate
			}
		}
	})
	switch {
	case j == nil:
		return fmt.Errorf("job %q is %w; it may have ended", id, model.ErrNotFound)
	case j.spec.Cancel == nil:
		return fmt.Errorf("%w request: job %s cannot be cancelled, since %s is not safe to use until it ends", model.ErrInvalid, id, j.spec.Subject)
	}
	if err := j.spec.Cancel(ctx); err != nil || j.spec.Due != nil {
		return err
	}
	j.Stop()
	switch err := j.Wait(ctx); {
	case err == nil:
		return fmt.Errorf("%w request: job %s has finished", model.ErrInvalid, id)
	case !errors.Is(err, model.ErrCancelled):
		return err
	}
	return nil
}

// Interrupt ends the jobs that would not resume after a restart, and does not wait for them.
func (r *Runner) Interrupt() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, j := range r.jobs {
		if j.spec.Due == nil {
			j.cancel(context.Canceled)
		}
	}
}

// Close interrupts every job, and waits for them. Those that are still Due resume at the next start.
func (r *Runner) Close() {
	r.edit(r.stop)
	r.tasks.Wait()
}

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
