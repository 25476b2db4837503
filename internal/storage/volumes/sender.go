package volumes

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/copier"
	"berth.io/berth/internal/storage/jobs"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/transfer"
)

// SendStage is how far a Sender has come.
type SendStage string

// The stages.
const (
	StageCopying SendStage = "Copying"
	// StageCaughtUp has copied everything, and follows the changes.
	StageCaughtUp SendStage = "CaughtUp"
	// StageSent means that the new copy is Received. A move's old one is Sealed.
	StageSent SendStage = "Sent"
	// StageFailed is final.
	StageFailed SendStage = "Failed"
)

// Sending says what to send.
type Sending struct {
	// ID names the transfer, and is the key of its hashes.
	ID, Volume string
	// Move says that the new copy is to replace the volume. Otherwise it is a new volume, which shows one moment of this one.
	Move bool
	// OnChange follows each change of the status but for progress, and must not block.
	OnChange func()
}

// Wish is what may change while a volume is being sent.
type Wish struct {
	// Target is nil while it is not known. It is compared with ==.
	Target transfer.Target
	// Limit, if set, paces the bytes that are sent, until the Cutover.
	Limit *rate.Limiter
	// Cutover keeps further pods from a moving volume, which is sealed as soon as no pod has it.
	Cutover bool
}

// NewLimit returns a Wish's Limit, which several may share.
func NewLimit(bytesPerSecond int64) *rate.Limiter {
	return rate.NewLimiter(rate.Limit(bytesPerSecond), limitBurst)
}

const limitBurst = 64 << 10

// SendStatus is what a Sender has done.
type SendStatus struct {
	Stage SendStage
	// Reason says why it has failed, or what it is waiting for or trying again after.
	Reason string
	// Retrying says that Reason is a failure.
	Retrying bool
	// Cancelled says that it has failed because an operator has cancelled its job.
	Cancelled bool
	// Slow says why a move's last pass may be long, or was.
	Slow string
	// DoneBytes of TotalBytes have been read, and SentBytes of those were new to the target.
	DoneBytes, TotalBytes, SentBytes int64
	// Digest is set once it has Sent.
	Digest copier.Digest
}

// Sender copies one volume to a target, as a job, through any failure that is not final. It is safe for concurrent use.
type Sender struct {
	Sending
	t *Transfers
	// job is set under t.mu.
	job  *jobs.Job
	wake chan struct{}
	// touched says that the volume has been given a device since the flag was last cleared.
	touched atomic.Bool
	// follower is the job's own.
	follower *follower

	mu     sync.Mutex
	wished Wish
	// steered is closed when wished changes.
	steered chan struct{}
	status  SendStatus
	// abandon ends the attempt that uses the wished target.
	abandon context.CancelFunc
}

// Send starts to send a volume, or returns the Sender of that transfer. It sends nothing until it is steered to a target.
func (t *Transfers) Send(sending Sending) *Sender {
	t.mu.Lock()
	defer t.mu.Unlock()
	if s := t.senders[sending.ID]; s != nil {
		return s
	}
	s := &Sender{Sending: sending, t: t, wake: make(chan struct{}, 1), steered: make(chan struct{}), status: SendStatus{Stage: StageCopying}, abandon: func() {}}
	kind := model.JobSend
	if sending.Move {
		kind = model.JobMove
	}
	t.senders[s.ID] = s
	s.job = t.m.Jobs.Start(jobs.Spec{
		Kind: kind, Key: s.ID, Subject: subjectOf(s.record()), Unbounded: true, LastRetry: 2 * time.Second, Run: s.run,
		Due: func() bool { stage := s.Status().Stage; return stage != StageSent && stage != StageFailed },
		Cancel: func(ctx context.Context) error {
			if s.stop(); s.Status().Stage == StageSent {
				return fmt.Errorf("%w request: all has been sent", model.ErrInvalid)
			}
			s.report(func(status *SendStatus) {
				status.Stage, status.Cancelled, status.Reason = StageFailed, true, "an operator has cancelled it"
			})
			return ctx.Err()
		},
	})
	return s
}

func (s *Sender) record() ledger.Volume { return s.t.m.Ledger.State().Volumes.Get(s.Volume) }

// Steer replaces what is wished.
func (s *Sender) Steer(wish Wish) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if wish.Target != s.wished.Target {
		s.abandon()
	}
	if wish != s.wished {
		close(s.steered)
		s.wished, s.steered = wish, make(chan struct{})
		s.nudge()
	}
}

func (s *Sender) wish() Wish {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.wished
}

// Status returns what it has done so far.
func (s *Sender) Status() SendStatus {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.status
}

func (s *Sender) report(change func(*SendStatus)) {
	s.mu.Lock()
	before := s.status
	change(&s.status)
	before.DoneBytes, before.TotalBytes, before.SentBytes = s.status.DoneBytes, s.status.TotalBytes, s.status.SentBytes
	changed := before != s.status
	s.mu.Unlock()
	if changed && s.OnChange != nil {
		s.OnChange()
	}
}

func (s *Sender) nudge() { async.Wake(s.wake) }
func (s *Sender) touch() { s.touched.Store(true) }

// pause waits for a nudge, or that long.
func (s *Sender) pause(ctx context.Context, longest time.Duration) error {
	select {
	case <-s.wake:
	case <-time.After(longest):
	case <-ctx.Done():
	}
	return ctx.Err()
}

// stop ends the job, and waits for it.
func (s *Sender) stop() {
	s.t.mu.Lock()
	job := s.job
	s.t.mu.Unlock()
	job.Stop()
	_ = job.Wait(context.Background()) // Its status says how it has ended.
	s.unfollow()
}

// unfollow lets go of the volume's device and its tracker.
func (s *Sender) unfollow() {
	s.mu.Lock()
	follower := s.follower
	s.follower = nil
	s.mu.Unlock()
	follower.close()
}

// run makes one attempt.
func (s *Sender) run(job context.Context, progress jobs.Progress) error {
	ctx, abandon := context.WithCancel(job)
	defer abandon()
	s.mu.Lock()
	target := s.wished.Target
	s.abandon = abandon
	s.mu.Unlock()
	if target == nil {
		<-ctx.Done()
		return job.Err()
	}
	digest, err := s.attempt(ctx, &outlet{ctx: ctx, sender: s, target: target, session: transfer.Session(rand.Text())}, func(done, total int64) {
		progress(done, total)
		s.report(func(status *SendStatus) { status.DoneBytes, status.TotalBytes = done, total })
	})
	final := errors.Is(err, model.ErrInvalid) || errors.Is(err, model.ErrNotFound) || errors.Is(err, copier.ErrRestless) || errors.Is(err, model.ErrInUse) && !s.Move
	switch {
	case err == nil:
		s.report(func(status *SendStatus) {
			status.Stage, status.Digest, status.Reason, status.Retrying = StageSent, digest, "", false
		})
	case ctx.Err() != nil:
		return job.Err()
	case final:
		s.unfollow()
		s.report(func(status *SendStatus) { status.Stage, status.Reason = StageFailed, err.Error() })
	default:
		s.report(func(status *SendStatus) {
			status.Stage, status.Reason, status.Retrying = StageCopying, err.Error(), true
		})
	}
	return err
}

// admit checks the volume under its lock. Whatever deletes, grows or seals it has then either ended, or will see this Sender.
func (s *Sender) admit(ctx context.Context) (sent copier.Digest, _ error) {
	release, err := s.t.m.locks.Lock(ctx, s.Volume)
	if err != nil {
		return "", err
	}
	defer release()
	v := s.record()
	switch {
	case v.Phase != ledger.Ready || v.Of != "" || v.Arriving():
		return "", fmt.Errorf("volume %q is %w on this node", s.Volume, model.ErrNotFound)
	case v.Role != "" && v.Transfer != s.ID:
		return "", fmt.Errorf("volume %q is sealed by another move", s.Volume)
	case s.t.m.checkNotRollingBack(v) != nil:
		return "", fmt.Errorf("volume %q is being rolled back", s.Volume)
	case v.GrowBytes != 0:
		return "", fmt.Errorf("volume %q is growing", s.Volume)
	}
	return copier.Digest(v.Digest), nil
}

func (s *Sender) attempt(ctx context.Context, to *outlet, progress jobs.Progress) (copier.Digest, error) {
	if sent, err := s.admit(ctx); sent != "" || err != nil {
		return sent, err
	}
	if err := s.t.noteSending(s.Volume); err != nil {
		return "", err
	}
	if s.Move {
		return s.move(ctx, to, progress)
	}
	return s.capture(ctx, to, progress)
}

// awaitTurn waits until few enough others make their first pass.
func (s *Sender) awaitTurn(ctx context.Context) (release func(), _ error) {
	select {
	case s.t.bulk <- struct{}{}:
		return sync.OnceFunc(func() { <-s.t.bulk }), nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// capture sends the volume as it is at one moment.
func (s *Sender) capture(ctx context.Context, to *outlet, progress jobs.Progress) (copier.Digest, error) {
	m := s.t.m
	leave, err := s.awaitTurn(ctx)
	if err != nil {
		return "", err
	}
	defer leave()
	v := s.record()
	offer, err := m.offer(ctx, v)
	if err != nil {
		return "", err
	}
	// The sums are read first, so that a dead link keeps no pod from stopping.
	var sums []byte
	if err := to.begin(offer, func(r io.Reader) (err error) {
		sums, err = io.ReadAll(io.LimitReader(r, copier.MostSumBytes))
		return err
	}); err != nil {
		return "", err
	}
	if v.SnapshotAt == 0 {
		release, err := m.captures.Lock(ctx, v.Name)
		if err != nil {
			return "", err
		}
		defer release()
	}
	v = s.record()
	v.Rebinding = true // Its label may come to name another claim while it is read.
	result, err := m.capture(ctx, v, copier.Copy{To: to, Size: v.SizeBytes, Key: s.ID, Has: bytes.NewReader(sums), Progress: progress})
	if err != nil {
		return "", err
	}
	return result.Digest, to.finish(transfer.Summary{Digest: result.Digest, Due: v.Due})
}

// outlet is one session with a target, as a copier.Sink.
type outlet struct {
	ctx     context.Context
	sender  *Sender
	target  transfer.Target
	session transfer.Session
}

func (o *outlet) begin(offer transfer.Offer, read func(sums io.Reader) error) error {
	err := o.target.Begin(o.ctx, o.session, offer, read)
	if err == nil {
		o.sender.report(func(status *SendStatus) { status.Reason, status.Retrying = "", false })
	}
	return err
}

// pace waits until the limit allows that many bytes, or another wish has replaced it.
func (s *Sender) pace(ctx context.Context, bytes int) error {
	s.mu.Lock()
	wish, steered := s.wished, s.steered
	s.mu.Unlock()
	if wish.Limit == nil || wish.Cutover {
		return nil
	}
	select {
	case <-time.After(wish.Limit.ReserveN(time.Now(), bytes).Delay()):
	case <-steered:
	case <-ctx.Done():
	}
	return ctx.Err()
}

func (o *outlet) WriteAt(data []byte, offset int64) (int, error) {
	for left := len(data); left > 0; left -= limitBurst {
		if err := o.sender.pace(o.ctx, min(left, limitBurst)); err != nil {
			return 0, err
		}
	}
	if err := o.target.Write(o.ctx, o.session, offset, int64(len(data)), bytes.NewReader(data)); err != nil {
		return 0, err
	}
	o.sender.report(func(status *SendStatus) { status.SentBytes += int64(len(data)) })
	return len(data), nil
}

func (o *outlet) Sync() error { return o.target.Sync(o.ctx, o.session) }

func (o *outlet) finish(summary transfer.Summary) error {
	return o.target.Finish(o.ctx, o.session, summary)
}
