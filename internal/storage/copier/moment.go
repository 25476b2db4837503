package copier

import (
	"context"
	"time"

	"golang.org/x/sys/unix"
)

// Capture reads the last changes of a writer that is held into at most that much memory, so that no freeze waits for the
// sink. It says whether it had read them all by the deadline. Deliver follows in any case, once the writer goes on.
func (s *Session) Capture(ctx context.Context, deadline time.Time, memory int64) (complete bool, _ error) {
	s.kept = &spool{limit: memory}
	// Something may write in spite of the freeze, so it is complete only after a pass in which nothing has.
	for range passes {
		proven, err := s.tracker.Verify()
		if err != nil {
			s.counting = false
			return false, err
		}
		s.tracker.Take(s.chunks.mark)
		if err := s.settled(proven); err != nil || s.chunks.dueBytes() > memory-s.kept.size {
			return false, err
		}
		if s.chunks.dueBytes() == 0 {
			return true, nil
		}
		if err := s.chunks.send(ctx, s.kept, deadline); err != nil || s.chunks.dueBytes() > 0 {
			return false, err
		}
	}
	return false, nil
}

// Deliver writes what Capture has read, and returns the digest that the sink then has. After an error of either, only Resume may follow.
func (s *Session) Deliver() (Digest, error) {
	kept := s.kept
	if s.kept = nil; kept == nil {
		return s.chunks.digest(), nil
	}
	return s.chunks.digest(), kept.flush(s.to)
}

// Rest gives back the memory that only copying needs.
func (s *Session) Rest() {
	s.kept = nil
	s.chunks.rest()
}

// Rest gives back the memory that only receiving needs.
func (r *Replica) Rest() { r.rest() }

func (b buffers) rest() { _ = unix.Madvise(b.memory, unix.MADV_DONTNEED) } // At worst, the memory stays.
