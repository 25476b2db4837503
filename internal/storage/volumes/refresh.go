package volumes

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/copier"
	"berth.io/berth/internal/storage/jobs"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
	"berth.io/berth/internal/storage/transfer"
)

const (
	// captureBytes of a volume's last changes are read while it is frozen, within copier.Patience.
	captureBytes = 64 * units.Mi
	// freezes is how often a refresh tries that. The last two times it allows lastFactor times both.
	freezes    = 5
	lastFactor = 4
)

var (
	errInterrupted = errors.New("the refresh has given way to other work")
	errUnknownPeer = errors.New("waiting for the agent of the standby's node")
)

// source is a volume that has a standby.
type source struct {
	s        *Standbys
	id, name string
	trail    *trail
	guarded  atomic.Bool

	// Standbys.mu guards these. attempt is set while a refresh may have the volume open.
	status  SourceStatus
	attempt *attempt

	// The rest is the refresh's own.
	session *copier.Session
	shape   shape
	// Bytes is open only during a refresh.
	pool.Bytes
	link link
	// verified is when both ends were last read in full, and copied says that they have been.
	verified time.Time
	copied   bool
	progress jobs.Progress
	// summary is what the last capture has found.
	summary transfer.Summary
}

type attempt struct {
	cancel context.CancelCauseFunc
	done   chan struct{}
}

func (src *source) record() ledger.Volume { return src.s.m.Ledger.State().Volumes.Get(src.name) }

func (src *source) wish() Protection {
	src.s.mu.Lock()
	defer src.s.mu.Unlock()
	return src.status.Protection
}

func (src *source) report(change func(*SourceStatus)) {
	src.s.mu.Lock()
	defer src.s.mu.Unlock()
	change(&src.status)
}

func (src *source) close() {
	if src.trail.close(); src.session != nil {
		src.session.Close()
	}
}

// link is a session with a standby, as a copier.Sink. It lasts from one refresh to the next, until one fails.
type link struct {
	ctx     context.Context
	src     *source
	target  transfer.Target
	session transfer.Session
}

func (l *link) WriteAt(data []byte, offset int64) (int, error) {
	if err := l.target.Write(l.ctx, l.session, offset, int64(len(data)), bytes.NewReader(data)); err != nil {
		return 0, err
	}
	l.src.report(func(status *SourceStatus) { status.SentBytes += int64(len(data)) })
	return len(data), nil
}

func (l *link) Sync() error { return l.target.Sync(l.ctx, l.session) }

// refresh makes one attempt, as a job, and reports how that has ended.
func (r *refresher) refresh(ctx context.Context, verify bool) error {
	select {
	case r.turn <- struct{}{}:
		defer func() { <-r.turn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	err := errUnknownPeer
	if !slices.ContainsFunc(r.members, func(src *source) bool { return src.wish().Target == nil }) {
		job := r.m.Jobs.Start(jobs.Spec{
			Kind: model.JobRefresh, Key: r.set, Subject: subjectOf(r.members[0].record()), Unbounded: true,
			Run:    func(ctx context.Context, progress jobs.Progress) error { return r.attempt(ctx, verify, progress) },
			Cancel: func(context.Context) error { return nil }, // The standbys keep their last moment.
			End:    func(err error) error { return err },
		})
		defer context.AfterFunc(ctx, job.Stop)()
		err = job.Wait(context.WithoutCancel(ctx))
	}
	if ctx.Err() != nil || errors.Is(err, errInterrupted) {
		return err
	}
	for _, src := range r.members {
		src.report(func(status *SourceStatus) {
			if status.Reason = ""; err != nil {
				status.Reason = err.Error()
			}
		})
	}
	r.OnChange()
	return err
}

func (r *refresher) attempt(ctx context.Context, verify bool, progress jobs.Progress) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	running := &attempt{cancel, make(chan struct{})}
	defer close(running.done)
	done, total := make([]atomic.Int64, len(r.members)), make([]atomic.Int64, len(r.members))
	for i, src := range r.members {
		// A session counts all that it has ever read.
		first := int64(-1)
		src.progress = func(read, of int64) {
			if first < 0 {
				first = read
			}
			done[i].Store(read - first)
			total[i].Store(of - first)
			progress(sum(done), sum(total))
		}
		src.report(func(*SourceStatus) { src.attempt = running })
	}
	err := r.copy(ctx, verify)
	for _, src := range r.members {
		src.end(err)
	}
	if err != nil && errors.Is(context.Cause(ctx), errInterrupted) {
		return errInterrupted
	}
	return err
}

func sum(counts []atomic.Int64) (total int64) {
	for i := range counts {
		total += counts[i].Load()
	}
	return total
}

// each calls do for all the members at once.
func (r *refresher) each(do func(*source) error) error {
	var group errgroup.Group
	for _, src := range r.members {
		group.Go(func() error {
			err := do(src)
			if err != nil && len(r.members) > 1 {
				err = fmt.Errorf("%s: %w", subjectOf(src.record()), err)
			}
			return err
		})
	}
	return group.Wait()
}

func (r *refresher) copy(ctx context.Context, verify bool) error {
	for _, src := range r.members {
		if verify || src.copied && time.Since(src.verified) > verifyPeriod {
			src.verified = time.Time{}
		}
	}
	if err := r.each(func(src *source) error { return src.begin(ctx) }); err != nil {
		return err
	}
	if err := r.catchUp(ctx); err != nil {
		return err
	}
	var held time.Duration
	for freeze := 1; freeze <= freezes; freeze++ {
		start := time.Now()
		moment, err := r.capture(ctx, freeze)
		if held = max(held, time.Since(start)); err != nil {
			return err
		}
		failpoint.StandbyCaptured.Reach()
		if err := r.each(func(src *source) (err error) {
			src.report(func(status *SourceStatus) { status.Held = held })
			src.summary.Digest, err = src.session.Deliver()
			return err
		}); err != nil {
			return err
		}
		if !moment.IsZero() {
			round := transfer.Round{ID: rand.Text(), Members: len(r.members), At: moment.UnixNano()}
			return r.each(func(src *source) error {
				src.summary.Round = round
				return src.link.target.Finish(ctx, src.link.session, src.summary)
			})
		}
		if err := r.catchUp(ctx); err != nil {
			return err
		}
	}
	return copier.ErrRestless
}

// catchUp copies what has changed while the writers run, until little is left or that does not help.
func (r *refresher) catchUp(ctx context.Context) error {
	if slices.ContainsFunc(r.members, func(src *source) bool { return !src.copied }) {
		select {
		case r.bulk <- struct{}{}:
			defer func() { <-r.bulk }()
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	const rounds = 3
	for range rounds {
		start := time.Now()
		err := r.each(func(src *source) error {
			liveFilesystem{r.m, src.name}.Flush()
			_, err := src.session.Follow(ctx)
			src.copied = src.copied || err == nil
			return err
		})
		if err != nil || time.Since(start) < copier.Patience/2 {
			return err
		}
	}
	return nil
}

// capture freezes all the members, and reads their last changes. The moment is zero if those were too many.
func (r *refresher) capture(ctx context.Context, freeze int) (moment time.Time, _ error) {
	var names []string
	for _, src := range r.members {
		names = append(names, src.name)
	}
	release, err := r.m.captures.Lock(ctx, names...)
	if err != nil {
		return moment, err
	}
	defer release()
	factor := int64(1)
	if freeze >= freezes-1 {
		factor = lastFactor
	}
	held := func(bool) error {
		var late atomic.Bool
		now := time.Now()
		deadline := now.Add(time.Duration(factor) * copier.Patience)
		err := r.each(func(src *source) error {
			complete, err := src.session.Capture(ctx, deadline, factor*captureBytes)
			late.CompareAndSwap(false, !complete)
			return err
		})
		if !late.Load() {
			moment = now
		}
		return err
	}
	for _, src := range r.members {
		writer, err := src.openWriter(ctx)
		if err != nil {
			return moment, fmt.Errorf("%s: %w", subjectOf(src.record()), err)
		}
		if inner := held; writer.Root != nil {
			defer writer.Close()
			held = func(bool) error { return writer.Frozen(inner) }
		}
	}
	err = held(false)
	return moment, err
}

// check says why a volume cannot be read for its standby just now.
func (src *source) check(v ledger.Volume) error {
	switch {
	case v.Phase != ledger.Ready || v.Of != "" || v.SnapshotAt != 0:
		return fmt.Errorf("the volume is %w on this node", model.ErrNotFound)
	case v.Role != "":
		return errors.New("the volume is moving, or has been set aside")
	case v.GrowBytes != 0:
		return errors.New("the volume is growing")
	case v.Rollback.To != "":
		return errors.New("the volume is being rolled back")
	case v.FSType == "":
		return errors.New("a raw block volume cannot be frozen")
	}
	return nil
}

// openWriter returns the volume's filesystem, or none if nothing can write to it. It needs the volume's capture.
func (src *source) openWriter(ctx context.Context) (mounted, error) {
	m, v := src.s.m, src.record()
	if err := src.check(v); err != nil {
		return mounted{}, err
	}
	if shapeOf(v) != src.shape {
		src.attempt.cancel(errInterrupted)
		return mounted{}, errInterrupted
	}
	src.summary = transfer.Summary{Due: v.Due}
	root, _, err := openWriter(m.pools.Of(v), v)
	if err == nil && root == nil {
		err = m.checkAtRest(ctx, v)
	}
	if err == nil {
		err = src.trail.look(v)
	}
	if err != nil && root != nil {
		return mounted{}, errors.Join(err, root.Close())
	}
	return mounted{root}, err
}

// begin opens the volume, and a session with its standby unless the last one goes on.
func (src *source) begin(ctx context.Context) error {
	if err := src.guard(ctx); err != nil {
		return err
	}
	v, err := src.open(ctx)
	if err != nil {
		return err
	}
	if src.session == nil || src.shape != shapeOf(v) {
		session, err := copier.Copy{
			From: src, Size: v.SizeBytes, Key: src.id, Writer: liveFilesystem{src.s.m, src.name}, Tracker: src.trail,
			Progress: func(done, total int64) { src.progress(done, total) },
		}.Open()
		if err != nil {
			return err
		}
		if src.session != nil {
			src.session.Close()
		}
		src.session, src.shape, src.link, src.verified, src.copied = session, shapeOf(v), link{}, time.Now(), false
	}
	target, verify := src.wish().Target, src.verified.IsZero()
	if target == nil {
		return errUnknownPeer
	}
	if src.link.ctx = ctx; target == src.link.target && !verify {
		return nil
	}
	src.link = link{ctx, src, target, transfer.Session(rand.Text())}
	offer := transfer.Offer{SizeBytes: v.SizeBytes, SectorBytes: sectorOf(v, src.Bytes), Epoch: v.Epoch, Verify: verify}
	err = target.Begin(ctx, src.link.session, offer, func(sums io.Reader) error { return src.session.Resume(&src.link, sums) })
	if err == nil && verify {
		src.session.Track(src.trail)
		src.verified, src.copied = time.Now(), false
	}
	return err
}

func (src *source) open(ctx context.Context) (v ledger.Volume, err error) {
	m := src.s.m
	uncapture, err := m.captures.Lock(ctx, src.name)
	if err != nil {
		return v, err
	}
	defer uncapture()
	release, err := m.locks.Lock(ctx, src.name)
	if err != nil {
		return v, err
	}
	defer release()
	v = src.record()
	if err := src.check(v); err != nil {
		return v, err
	}
	if !src.guarded.Load() {
		return v, errInterrupted
	}
	if src.Bytes, err = m.pools.Of(v).Open(ctx, v, blockdev.ReadOnly); err != nil {
		return v, err
	}
	return v, src.trail.look(v)
}

// end lets go of the volume.
func (src *source) end(failure error) {
	if src.Bytes != nil {
		_ = src.Close() // It was only read.
	}
	if src.Bytes = nil; failure != nil {
		src.link = link{}
	}
	compared := 0
	if src.session != nil {
		src.session.Rest()
		compared, src.session.Compared = src.session.Compared, 0
	}
	src.report(func(status *SourceStatus) { src.attempt, status.Compared = nil, status.Compared+compared })
}
