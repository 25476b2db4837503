package copier

import (
	"bufio"
	"context"
	"io"
	"time"

	"berth.io/berth/internal/host/blockdev"
)

// Session is a copy that follows its source for as long as need be, and ends only once the writer
// has gone. After an error it goes on where it was. It is not safe for concurrent use.
type Session struct {
	Result
	chunks  *chunks
	to      Sink
	writer  Writer
	tracker Tracker
	// begun says that all has been marked once, and counting that the tracker has counted from a still moment before that.
	begun, counting bool
	// early has the chunks whose writes may not have landed yet.
	early []bool
	// kept has what Capture has read, until Deliver.
	kept *spool
}

// Open starts a Session. Its Writer, if there is one, is frozen for a moment only if the tracker finds no other at which it is still.
func (c Copy) Open() (*Session, error) {
	chunks, err := newChunks(c)
	if err != nil {
		return nil, err
	}
	return &Session{chunks: chunks, to: c.To, writer: c.Writer, tracker: c.Tracker, early: make([]bool, len(chunks.due))}, nil
}

// Close frees its memory.
func (s *Session) Close() { s.chunks.close() }

// Resume goes on with a sink whose Replica has those sums.
func (s *Session) Resume(to Sink, sums io.Reader) error {
	s.to = to
	return s.chunks.replace(bufio.NewReader(sums), s.chunks.markChunk)
}

// Track replaces the tracker, which may be nil. All is then compared again.
func (s *Session) Track(tracker Tracker) { s.tracker, s.begun, s.counting = tracker, false, false }

// Follow copies what has changed, pass after pass, and syncs it. It says whether
// the last pass was small. If not, the source changes as fast as it can be copied.
func (s *Session) Follow(ctx context.Context) (small bool, _ error) {
	for pass, before := 1, int64(0); ; pass++ {
		if err := s.gather(); err != nil {
			return false, err
		}
		due, start := s.chunks.dueBytes(), time.Now()
		if err := s.chunks.send(ctx, s.to, time.Time{}); err != nil {
			return false, err
		}
		// Even with nothing to sync, this shows whether the sink is still there.
		if err := s.to.Sync(); err != nil {
			return false, err
		}
		if took := time.Since(start); took < Patience/5 || due == 0 || pass > 2 && due >= before || pass == passes {
			return (took < Patience || due == 0) && s.counting, nil
		}
		before = due
	}
}

// gather marks what can be copied now.
func (s *Session) gather() error {
	if s.tracker == nil {
		return s.begin(false)
	}
	if s.tracker.Early() {
		s.tracker.Take(s.markEarly)
	} else {
		s.tracker.Take(s.chunks.mark)
	}
	still, proven, err := s.tracker.Settle()
	if err == nil && !still && s.writer != nil && (!s.counting || s.tracker.Early()) {
		err = s.writer.Frozen(func(bool) (err error) {
			still = true
			proven, err = s.tracker.Verify()
			return err
		})
	}
	if err != nil {
		s.counting = false
		return err
	}
	if !still {
		return s.begin(false)
	}
	return s.settled(proven)
}

func (s *Session) markEarly(span blockdev.Span) {
	for at := span.Offset - span.Offset%s.chunks.chunk; at < min(span.Offset+span.Length, s.chunks.size); at += s.chunks.chunk {
		s.early[at/s.chunks.chunk] = true
	}
}

// settled follows a moment at which no write was under way.
func (s *Session) settled(proven bool) error {
	for i, marked := range s.early {
		if marked {
			s.early[i] = false
			s.chunks.markChunk(i)
		}
	}
	trusted := proven && s.counting
	s.counting = false
	err := s.begin(!trusted)
	s.counting = err == nil
	return err
}

// begin marks everything the first time, and again if writes may have been missed.
func (s *Session) begin(again bool) error {
	if s.begun && !again {
		return nil
	}
	if s.begun {
		s.Compared++
	}
	err := s.chunks.markAll()
	s.begun = err == nil
	return err
}

// Finish makes the sink durably equal to a source that nothing writes to any more.
func (s *Session) Finish(ctx context.Context) (Result, error) {
	proven := false
	if s.tracker != nil {
		var err error
		if proven, err = s.tracker.Verify(); err != nil {
			s.counting = false
			return s.Result, err
		}
		s.tracker.Take(s.chunks.mark)
	}
	s.Untracked = s.Untracked || !proven || !s.counting
	if err := s.settled(proven); err != nil {
		return s.Result, err
	}
	if err := s.chunks.send(ctx, s.to, time.Time{}); err != nil {
		return s.Result, err
	}
	s.Digest = s.chunks.digest()
	return s.Result, s.to.Sync()
}
