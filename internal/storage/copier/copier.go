// Package copier copies a volume's bytes while they are being written, and stops the writer only
// for the last changes. It knows no pool and no ledger, and never decides who may have the copy.
//
// A missed write would be silent corruption, so the copier keeps a hash of each chunk that it has
// sent. Unless its tracker proves to have seen every write, it reads all again and compares.
package copier

import (
	"bufio"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"io"
	"time"

	"berth.io/berth/internal/host/blockdev"
)

const (
	// Patience is how long a writer is held for its last changes, before it is let go on while they are copied.
	Patience = 500 * time.Millisecond
	// attempts is how often that is tried. The last time, it is held for as long as it takes.
	attempts = 5
	// doubts is how often a tracker may fail its proof, before that attempt is the last.
	doubts = 3
	// passes bounds the copying of changes before each attempt, and within it.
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
	// Flush passes on to the Source what is cached, which only makes the next freeze shorter.
	Flush()
	// Frozen runs do while the Source is consistent, and no write to it is under way. It tells do
	// if another had frozen the writer already, and fails if that has not lasted.
	Frozen(do func(already bool) error) error
}

// Tracker notes a Writer's writes from before the copy starts, as a writetrack.Tracker does.
type Tracker interface {
	// Early says whether a write is marked before it lands.
	Early() bool
	// Take reports and clears the marks.
	Take(visit func(blockdev.Span))
	// Verify says whether no write was missed since its last call. No write may be under way. It may add marks.
	Verify() (bool, error)
	// Settle is Verify at a moment when it happens that no write is under way, if one comes soon.
	Settle() (still, proven bool, _ error)
}

// Copy is one copy of Size bytes.
type Copy struct {
	From Source
	To   Sink
	Size int64
	// Key keeps a tenant from choosing data whose hashes collide. The default is random.
	Key string
	// Has, if set, reads a Replica's sums. The sink is then taken to be remote, and no freeze waits for it.
	Has io.Reader
	// Writer is nil if nothing changes the source.
	Writer Writer
	// Tracker may be nil. The writer is then held while all of the source is read a second time.
	Tracker Tracker
	// Member, if set, gives it the moment of the others in its Group.
	Member *Member
	// Progress is told how much has been read, and how much that will be as far as is known.
	Progress func(doneBytes, totalBytes int64)
}

// Result says how a copy went.
type Result struct {
	// Moment is when the source was as the sink now is. It is zero without a Writer or a Member.
	Moment time.Time
	// Held is the longest that the writer was held, and Holds how often it was.
	Held  time.Duration
	Holds int
	// Compared counts the times that all was read again, since writes may have been missed.
	Compared int
	// Untracked says that the writer was held for such a reading, since there was no tracker or it kept failing.
	Untracked bool
	// Digest is that of the sink.
	Digest Digest
}

// ErrRestless means that more changes before each freeze than can be kept in memory for a remote sink.
var ErrRestless = errors.New("it changes too quickly to be copied to another node while it is in use")

type run struct {
	Copy
	Result
	chunks *chunks
}

// Run makes the sink durably equal to the source at one moment. After an error, the sink is of no use.
func (c Copy) Run(ctx context.Context) (Result, error) {
	c.Key = cmp.Or(c.Key, rand.Text())
	chunks, err := newChunks(c)
	if err != nil {
		return Result{}, err
	}
	defer chunks.close()
	if c.Has != nil {
		if err := chunks.replace(bufio.NewReader(c.Has), chunks.markChunk); err != nil {
			return Result{}, err
		}
	}
	r := &run{Copy: c, chunks: chunks}
	err = r.converge(ctx)
	if c.Member.Leave(err); err != nil {
		return r.Result, err
	}
	r.Moment = cmp.Or(c.Member.Moment(), r.Moment)
	r.Digest = chunks.digest()
	return r.Result, c.To.Sync()
}

func (r *run) converge(ctx context.Context) error {
	if r.Writer == nil {
		if err := r.sendAll(ctx); err != nil {
			return err
		}
		if err := r.Member.Await(nil); err != nil {
			return err
		}
		return r.Member.Captured()
	}
	r.Writer.Flush()
	if err := r.hold(func(already bool) error { return r.begin(ctx, already && r.Member == nil) }); err != nil || !r.Moment.IsZero() {
		return err
	}
	if err := r.chunks.markAll(); err != nil {
		return err
	}
	for attempt := 1; ; attempt++ {
		if err := r.catchUp(ctx); err != nil {
			return err
		}
		if attempt == 1 {
			if err := r.Member.Await(func() error { return r.keepUp(ctx) }); err != nil {
				return err
			}
		}
		if err := r.capture(ctx, attempt); err != nil || r.chunks.dueBytes() == 0 {
			return err
		}
	}
}

// keepUp copies what has changed while the copy waited for its Group, whose other writers would be held for that.
func (r *run) keepUp(ctx context.Context) error {
	if r.Tracker != nil && r.Tracker.Early() {
		if err := r.hold(func(bool) error { return r.collect() }); err != nil {
			return err
		}
	}
	return r.catchUp(ctx)
}

// capture holds the writer for its last changes. A remote sink gets them only afterwards.
func (r *run) capture(ctx context.Context, attempt int) error {
	finish := func(bool) error {
		if err := r.finish(ctx, attempt); err != nil || r.chunks.dueBytes() > 0 {
			return err
		}
		return r.Member.Captured()
	}
	if r.Has == nil {
		return r.hold(finish)
	}
	remote, kept := r.To, new(spool)
	r.To = kept
	err := r.hold(finish)
	switch r.To = remote; {
	case err != nil && !errors.Is(err, errSpoolFull):
		return err
	case err != nil && attempt >= attempts:
		return ErrRestless
	}
	return kept.flush(remote)
}

func (r *run) sendAll(ctx context.Context) error {
	if err := r.chunks.markAll(); err != nil {
		return err
	}
	return r.chunks.send(ctx, r.To, time.Time{})
}

// begin starts the tracker's count at a moment when no write is under way. Whoever
// has frozen the writer already wants this very moment, so then it makes the whole copy.
func (r *run) begin(ctx context.Context, already bool) error {
	if r.Tracker != nil {
		r.Tracker.Take(func(blockdev.Span) {})
		if _, err := r.Tracker.Verify(); err != nil {
			return err
		}
	}
	if !already {
		return nil
	}
	if r.Tracker != nil {
		if err := r.chunks.markAll(); err != nil {
			return err
		}
	}
	return r.finish(ctx, attempts)
}

// catchUp copies what is due, and then what has changed meanwhile, for as long as that shrinks.
func (r *run) catchUp(ctx context.Context) error {
	for pass := 1; ; pass++ {
		before := r.chunks.dueBytes()
		if err := r.chunks.send(ctx, r.To, time.Time{}); err != nil {
			return err
		}
		// Freezing flushes too, and the writer would wait for whatever is left unsynced here.
		if err := r.To.Sync(); err != nil {
			return err
		}
		if r.Writer.Flush(); r.Tracker == nil || r.Tracker.Early() {
			return nil
		}
		r.Tracker.Take(r.chunks.mark)
		if due := r.chunks.dueBytes(); r.chunks.estimate() < Patience/50 || pass > 1 && due >= before || pass == passes {
			return nil
		}
	}
}

// finish copies the last changes of a writer that is held. It leaves some due if that would take too long.
func (r *run) finish(ctx context.Context, attempt int) error {
	if r.Moment = time.Now(); r.Tracker == nil {
		r.Compared, r.Untracked = 1, true
		return r.sendAll(ctx)
	}
	// Something may write in spite of the freeze, so the copy is done only after a pass in which nothing has.
	for range passes {
		if err := r.collect(); err != nil || r.chunks.dueBytes() == 0 {
			return err
		}
		deadline := r.Moment.Add(Patience)
		switch r.Untracked = r.Compared >= doubts; {
		case r.Untracked, attempt == attempts:
			deadline = time.Time{}
		// An early tracker's changes are known only now. Copying them first makes the next hold short.
		case r.chunks.estimate() > Patience, r.Tracker.Early() && attempt == 1 && r.chunks.estimate() > Patience/10:
			return nil
		}
		if err := r.chunks.send(ctx, r.To, deadline); err != nil || r.chunks.dueBytes() > 0 {
			return err
		}
	}
	return errors.New("the volume keeps changing, though it is frozen")
}

// collect marks what has changed, or everything if the tracker may have missed a write.
func (r *run) collect() error {
	proven, err := r.Tracker.Verify()
	if r.Tracker.Take(r.chunks.mark); proven || err != nil {
		return err
	}
	r.Compared++
	return r.chunks.markAll()
}

func (r *run) hold(do func(already bool) error) error {
	start := time.Now()
	r.Holds++
	err := r.Writer.Frozen(do)
	r.Held = max(r.Held, time.Since(start))
	return err
}
