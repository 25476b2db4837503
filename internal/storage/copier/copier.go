// Package copier copies a volume's bytes while they are being written, and stops the writer only
// for the last changes. It knows no pool and no ledger, and never decides who may have the copy.
//
// A missed write would be silent corruption, so the copier keeps a hash of each chunk that it has
// sent. Unless its tracker proves to have seen every write, it reads all again and compares.
package copier

import (
	"context"
	"io"
	"time"

	"berth.io/berth/internal/host/blockdev"
)

const (
	// Patience is how long a writer is held for its last changes, before it is let go on while they are copied.
	Patience = 500 * time.Millisecond
	// attempts is how often that is tried. The last time, it is held for as long as it takes.
	attempts = 5
	// passes bounds the copying of changes before each attempt.
	passes = 8
)

// Source is a volume's bytes. It is read from several goroutines, into buffers that are aligned for direct I/O.
type Source interface {
	io.ReaderAt
	// Extents calls visit with ranges that cover all that may not be zeros.
	Extents(visit func(blockdev.Span)) error
}

// Sink reads as zeros wherever it has not been written. It is written as a Source is read.
type Sink interface {
	io.WriterAt
	Sync() error
}

// Writer is what changes a Source, such as a mounted filesystem.
type Writer interface {
	// Sync passes on to the Source what is cached.
	Sync() error
	// Frozen runs do while the Source is consistent, and no write to it is under way.
	Frozen(do func() error) error
}

// Tracker notes a Writer's writes from before the copy starts, as a writetrack.Tracker does.
type Tracker interface {
	// Early says whether a write is marked before it lands.
	Early() bool
	// Take reports and clears the marks.
	Take(visit func(blockdev.Span))
	// Verify says whether no write was missed since its last call. No write may be under way.
	Verify() (bool, error)
}

// Copy is one copy of Size bytes.
type Copy struct {
	From Source
	To   Sink
	Size int64
	// Writer is nil if nothing changes the source.
	Writer Writer
	// Tracker may be nil. The writer is then held while all of the source is read a second time.
	Tracker Tracker
	// Progress is told how much has been read, and how much that will be as far as is known.
	Progress func(doneBytes, totalBytes int64)
}

// Result says how a copy went.
type Result struct {
	// Moment is when the source was as the sink now is. It is zero without a Writer.
	Moment time.Time
	// Held is the longest that the writer was held, and Holds how often it was.
	Held  time.Duration
	Holds int
	// Compared counts the times that all was read again, since writes may have been missed.
	Compared int
	// Outrun says that the changes never became few enough to copy within Patience.
	Outrun bool
}

type run struct {
	Copy
	Result
	chunks *chunks
}

// Run makes the sink durably equal to the source at one moment. After an error, the sink is of no use.
func (c Copy) Run(ctx context.Context) (Result, error) {
	chunks, err := newChunks(c)
	if err != nil {
		return Result{}, err
	}
	defer chunks.close()
	r := &run{Copy: c, chunks: chunks}
	if err := r.converge(ctx); err != nil {
		return r.Result, err
	}
	return r.Result, c.To.Sync()
}

func (r *run) converge(ctx context.Context) error {
	if err := r.begin(); err != nil {
		return err
	}
	if r.Writer == nil {
		return r.chunks.send(ctx, time.Time{})
	}
	for attempt := 1; ; attempt++ {
		if err := r.catchUp(ctx); err != nil {
			return err
		}
		if err := r.hold(func() error { return r.finish(ctx, attempt) }); err != nil || r.chunks.dueBytes() == 0 {
			return err
		}
	}
}

func (r *run) begin() error {
	if r.Writer != nil {
		if err := r.Writer.Sync(); err != nil {
			return err
		}
	}
	// A write that was queued before the tracker started has no mark, so it must land before the first read.
	if r.Tracker != nil && r.Tracker.Early() {
		if err := r.hold(func() error {
			r.Tracker.Take(func(blockdev.Span) {})
			_, err := r.Tracker.Verify()
			return err
		}); err != nil {
			return err
		}
	}
	return r.From.Extents(r.chunks.mark)
}

// catchUp copies what is due, and then what has changed meanwhile, for as long as that shrinks.
func (r *run) catchUp(ctx context.Context) error {
	for pass := 1; ; pass++ {
		before := r.chunks.dueBytes()
		if err := r.chunks.send(ctx, time.Time{}); err != nil {
			return err
		}
		// Freezing flushes too, and the writer would wait for whatever is left unsynced here.
		if err := r.To.Sync(); err != nil {
			return err
		}
		if err := r.Writer.Sync(); err != nil || r.Tracker == nil || r.Tracker.Early() {
			return err
		}
		r.Tracker.Take(r.chunks.mark)
		if due := r.chunks.dueBytes(); r.chunks.estimate() < Patience/50 || pass > 1 && due >= before || pass == passes {
			return nil
		}
	}
}

// finish copies the last changes of a writer that is held. It leaves some due if that would take too long.
func (r *run) finish(ctx context.Context, attempt int) (err error) {
	r.Moment = time.Now()
	var proven bool
	if r.Tracker != nil {
		if proven, err = r.Tracker.Verify(); err != nil {
			return err
		}
		r.Tracker.Take(r.chunks.mark)
	}
	if !proven {
		r.Compared++
		r.chunks.markSent()
		if err := r.From.Extents(r.chunks.mark); err != nil {
			return err
		}
	}
	switch {
	case r.Tracker == nil, attempt == attempts:
		r.Outrun = r.Tracker != nil && r.chunks.estimate() > Patience
		return r.chunks.send(ctx, time.Time{})
	// An early tracker's changes are known only now. Copying them first makes the next hold short.
	case r.chunks.estimate() > Patience, r.Tracker.Early() && attempt == 1 && r.chunks.estimate() > Patience/10:
		return nil
	}
	return r.chunks.send(ctx, r.Moment.Add(Patience))
}

func (r *run) hold(do func() error) error {
	start := time.Now()
	r.Holds++
	err := r.Writer.Frozen(do)
	r.Held = max(r.Held, time.Since(start))
	return err
}
