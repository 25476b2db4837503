package volumes

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"time"

	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/base/keylock"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/host/luks"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/copier"
	"berth.io/berth/internal/storage/disks"
	"berth.io/berth/internal/storage/jobs"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
	"berth.io/berth/internal/storage/transfer"
)

// A move that has caught up copies the changes this often: while it waits, and while its pods are stopping.
const (
	waitingPeriod = 5 * time.Second
	cutoverPeriod = 500 * time.Millisecond
)

// follower is what a move keeps of its source from one attempt to the next, so that a cut link costs no second reading.
type follower struct {
	bytes   pool.Bytes
	session *copier.Session
	// device keeps the tracked device from going while pods come and go. It is nil until the volume has had one.
	device  *os.File
	tracker Tracker
	// watching says that the session has its first tracker, and blind why that is none.
	watching bool
	blind    string
	// copied says that the first pass is done.
	copied bool
}

func (f *follower) close() {
	if f == nil {
		return
	}
	f.session.Close()
	if f.tracker != nil {
		_ = f.tracker.Close() // It goes with the process in any case.
	}
	_ = errors.Join(f.device.Close(), f.bytes.Close()) // Neither was written.
}

// offer describes a volume to a target.
func (m *Manager) offer(ctx context.Context, v ledger.Volume) (transfer.Offer, error) {
	bytes, err := m.pools.Of(v).Open(ctx, v, blockdev.ReadOnly)
	if err != nil {
		return transfer.Offer{}, err
	}
	return transfer.Offer{SizeBytes: v.SizeBytes, SectorBytes: sectorOf(v, bytes)}, bytes.Close()
}

// move follows the volume until it can be sealed, and then sends its last changes.
func (s *Sender) move(ctx context.Context, to *outlet, progress jobs.Progress) (copier.Digest, error) {
	f, err := s.follow(ctx, progress)
	if err != nil {
		return "", err
	}
	v := s.record()
	if err := to.begin(transfer.Offer{SizeBytes: v.SizeBytes, SectorBytes: sectorOf(v, f.bytes)}, func(sums io.Reader) error { return f.session.Resume(to, sums) }); err != nil {
		return "", err
	}
	for flushed := false; ; {
		cutover := s.wish().Cutover
		if cutover && f.copied {
			switch err := s.seal(ctx, f); {
			case err == nil:
				return s.finish(ctx, f, to)
			case !errors.Is(err, model.ErrInUse):
				return "", err
			default:
				s.report(func(status *SendStatus) { status.Reason = "waiting for its pods to stop: " + err.Error() })
			}
		}
		if cutover && !flushed {
			flushed = true
			liveFilesystem{s.t.m, s.Volume}.Flush()
		}
		if err := s.catchUp(ctx, f); err != nil {
			return "", err
		}
		period := waitingPeriod
		if cutover {
			period = cutoverPeriod
		}
		if err := s.pause(ctx, period); err != nil {
			return "", err
		}
	}
}

// follow returns the follower, which it makes the first time.
func (s *Sender) follow(ctx context.Context, progress jobs.Progress) (*follower, error) {
	s.mu.Lock()
	f := s.follower
	s.mu.Unlock()
	if f != nil {
		return f, nil
	}
	v := s.record()
	bytes, err := s.t.m.pools.Of(v).Open(ctx, v, blockdev.ReadOnly)
	if err != nil {
		return nil, err
	}
	session, err := copier.Copy{From: bytes, Size: v.SizeBytes, Key: s.ID, Writer: liveFilesystem{s.t.m, s.Volume}, Progress: progress}.Open()
	if err != nil {
		return nil, errors.Join(err, bytes.Close())
	}
	f = &follower{bytes: bytes, session: session}
	s.mu.Lock()
	s.follower = f
	s.mu.Unlock()
	return f, nil
}

func (s *Sender) catchUp(ctx context.Context, f *follower) error {
	if !f.copied {
		leave, err := s.awaitTurn(ctx)
		if err != nil {
			return err
		}
		defer leave()
		liveFilesystem{s.t.m, s.Volume}.Flush()
	}
	if err := s.locked(ctx, func() error { return s.watch(f) }); err != nil {
		return err
	}
	small, err := f.session.Follow(ctx)
	if err != nil {
		return err
	}
	if !f.copied {
		f.copied = true
		s.nudge()
	}
	failpoint.MoveCaughtUp.Reach()
	stage, others := StageCaughtUp, s.checkAlone(s.t.m.Ledger.State())
	if others != nil {
		stage = StageCopying
	}
	s.report(func(status *SendStatus) {
		if status.Stage, status.Slow = stage, f.blind; f.blind == "" && !small {
			status.Slow = "it changes about as fast as it can be copied"
		}
		if others != nil {
			status.Reason = others.Error()
		} else if !s.wished.Cutover {
			status.Reason = ""
		}
	})
	return nil
}

// locked runs do while nothing stages, unstages or copies the volume.
func (s *Sender) locked(ctx context.Context, do func() error) error {
	for _, locks := range []*keylock.Locks[string]{&s.t.m.captures, &s.t.m.locks} {
		release, err := locks.Lock(ctx, s.Volume)
		if err != nil {
			return err
		}
		defer release()
	}
	return do()
}

// watch gives the session a tracker for the device that the volume has now. It needs the volume's lock.
func (s *Sender) watch(f *follower) error {
	if touched := s.touched.Swap(false); f.device != nil || f.watching && !touched {
		return nil
	}
	f.watching = false
	m, v := s.t.m, s.record()
	node, err := m.pools.Of(v).Device(v)
	if errors.Is(err, model.ErrDetached) || v.SnapshotAt != 0 || v.Role == model.Sealed {
		f.session.Track(untouched{})
		f.watching = true
		return nil
	} else if err != nil {
		return err
	}
	device, err := os.Open(node.Path)
	if err != nil {
		return err
	}
	if now, err := m.pools.Of(v).Device(v); err != nil || now != node {
		return errors.Join(fmt.Errorf("%s is %w", node.Path, blockdev.ErrChanged), device.Close())
	}
	f.device, f.watching = device, true
	if f.session.Track(nil); pool.Passthrough(v) {
		f.blind = "a pod can write to a raw disk unseen, so all of it is read again while the pod is stopped"
	} else if tracker, err := m.Track(node.Number, v.SizeBytes); err != nil {
		f.blind = "its writes cannot be tracked, so all of it is read again while the pod is stopped: " + err.Error()
	} else {
		f.tracker = tracker
		f.session.Track(tracker)
	}
	return nil
}

// untouched tracks a volume that has no device. Whatever gives it one makes watch replace this.
type untouched struct{}

func (untouched) Early() bool                           { return false }
func (untouched) Take(func(blockdev.Span))              {}
func (untouched) Verify() (bool, error)                 { return true, nil }
func (untouched) Settle() (still, proven bool, _ error) { return true, true, nil }

// checkAlone returns model.ErrInUse while other copies need the volume.
func (s *Sender) checkAlone(state ledger.State) error {
	if s.record().Role == model.Sealed {
		return nil // Any that has begun since is waiting for this move to end.
	}
	if slices.ContainsFunc(s.t.sendersOf(s.Volume), func(other *Sender) bool { return other != s && other.Status().Stage != StageSent }) {
		return fmt.Errorf("it is %w as the source of a copy on another node", model.ErrInUse)
	}
	return checkUncopied(state, s.Volume)
}

// seal makes it durable that the volume no longer changes. It fails with model.ErrInUse until nothing can write to it.
func (s *Sender) seal(ctx context.Context, f *follower) error {
	return s.locked(ctx, func() error {
		if err := s.watch(f); err != nil {
			return err
		}
		if err := s.t.m.checkAtRest(ctx, s.record()); err != nil {
			return err
		}
		// Its last user's close has not flushed the device's cache, since the follower has it open too.
		if f.device != nil {
			if err := f.device.Sync(); err != nil {
				return err
			}
		}
		if err := s.t.assume(ctx, s.Volume, s.checkAlone, func(v *ledger.Volume) { v.Role, v.Transfer = model.Sealed, s.ID }, failpoint.MoveSealed); err != nil {
			return err
		}
		failpoint.MoveLabelled.Reach()
		return nil
	})
}

// checkAtRest returns model.ErrInUse if anything but berth has the volume's device.
func (m *Manager) checkAtRest(ctx context.Context, v ledger.Volume) error {
	device, err := m.pools.Of(v).Device(v)
	if errors.Is(err, model.ErrDetached) || v.SnapshotAt != 0 {
		return nil
	} else if err != nil {
		return err
	}
	if err := disks.Unmounted(device); err != nil {
		return err
	}
	if _, err := luks.Plain(device); v.Encrypted && !errors.Is(err, luks.ErrClosed) || filesystem.Live(device) {
		return fmt.Errorf("%s is %w: it is still staged", device.Path, model.ErrInUse)
	}
	if v.FSType != "" || v.Encrypted {
		return nil
	}
	usage, err := m.Inventory.Host().Users(ctx, device)
	usage.Processes = slices.DeleteFunc(usage.Processes, func(p blockdev.Process) bool { return p.PID == os.Getpid() })
	if err == nil && len(usage.Processes)+len(usage.Loops)+len(usage.Holders) > 0 {
		err = fmt.Errorf("%s is %w by %s", device.Path, model.ErrInUse, usage)
	}
	return err
}

// finish sends the last changes of a Sealed volume.
func (s *Sender) finish(ctx context.Context, f *follower, to *outlet) (copier.Digest, error) {
	result, err := f.session.Finish(ctx)
	if err != nil {
		return "", err
	}
	v := s.record()
	if err := to.finish(transfer.Summary{Digest: result.Digest, Due: v.Due, SnapshotAt: v.SnapshotAt, HadStandby: v.HadStandby}); err != nil {
		return "", err
	}
	failpoint.MoveSent.Reach()
	s.t.m.Log.Info("sent a volume's last changes", "volume", v.Name, "rereads", result.Compared, "untracked", result.Untracked)
	s.report(func(status *SendStatus) {
		if status.Slow = ""; result.Untracked {
			status.Slow = cmp.Or(f.blind, "a write may have been missed, so all of it was read again while the pod was stopped")
		}
	})
	return result.Digest, s.locked(ctx, func() error {
		return s.t.m.Ledger.EditVolume(v.Name, func(v *ledger.Volume) { v.Digest = string(result.Digest) })
	})
}

// liveFilesystem is the filesystem of a volume that is followed, as a copier.Writer. It has that open only for a moment, or no pod could stop.
type liveFilesystem struct {
	m    *Manager
	name string
}

func (l liveFilesystem) with(do func(mounted) error) error {
	m := l.m
	release, busy := m.captures.Try(l.name)
	if busy != nil {
		return nil
	}
	defer release()
	v := m.Ledger.State().Volumes.Get(l.name)
	if v.FSType == "" {
		return nil
	}
	root, err := openRoot(m.pools.Of(v), v)
	if err != nil {
		return nil //nolint:nilerr // It is not mounted.
	}
	defer root.Close()
	return do(mounted{root})
}

func (l liveFilesystem) Flush() {
	_ = l.with(func(m mounted) error { m.Flush(); return nil })
}

// Frozen does not call do if there is nothing to freeze just now.
func (l liveFilesystem) Frozen(do func(already bool) error) error {
	return l.with(func(m mounted) error { return m.Frozen(do) })
}
