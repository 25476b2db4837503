package logs

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"time"

	"berth.io/berth/internal/base/fswatch"
)

// Options are those of a request for a pod's logs.
type Options struct {
	Follow, Timestamps bool
	// TailLines counts the container's lines, however many records each took.
	TailLines *int64
	// LimitBytes counts what is written, timestamps included.
	LimitBytes *int64
	Since      time.Time
	// Idle, if set, is called whenever a follower has written all that there is.
	Idle func() error
}

// Read copies the log at path to stdout and stderr, rotated files first. A nil
// writer drops its stream. Without Follow, a missing log is fs.ErrNotExist.
// With it, Read waits for more until done is closed, which says that the
// container has exited, and then copies what is left.
func Read(ctx context.Context, path string, opts Options, done <-chan struct{}, stdout, stderr io.Writer) error {
	r := &reader{path: path, printer: printer{opts: opts, stdout: stream{to: stdout}, stderr: stream{to: stderr}}}
	defer func() { closeAll(r.files) }()
	err := r.start(ctx, opts)
	if err == nil && opts.Follow {
		err = r.follow(ctx, done)
	} else if err == nil {
		err = r.drain(ctx)
	}
	if errors.Is(err, errLimit) {
		return nil
	}
	return err
}

type reader struct {
	path    string
	printer printer
	// files are open, oldest first.
	files []*file
}

func (r *reader) start(ctx context.Context, opts Options) (err error) {
	if r.files, err = openAll(r.path); err != nil {
		return err
	}
	if len(r.files) == 0 && !opts.Follow {
		return &fs.PathError{Op: "open", Path: r.path, Err: fs.ErrNotExist}
	}
	if opts.TailLines != nil && *opts.TailLines >= 0 {
		skipped, err := seekTail(ctx, r.files, *opts.TailLines)
		r.drop(skipped)
		return err
	}
	return nil
}

func (r *reader) drop(n int) {
	closeAll(r.files[:n])
	r.files = r.files[n:]
}

// drain prints all that has been written so far.
func (r *reader) drain(ctx context.Context) (err error) {
	var newer []*file
	if len(r.files) == 0 {
		newer, err = openAll(r.path)
	} else {
		newer, err = openAfter(r.path, r.files[len(r.files)-1])
	}
	if err != nil {
		return err
	}
	r.files = append(r.files, newer...)
	for i, f := range r.files {
		if i > 0 && i >= len(r.files)-len(newer) && f.number > r.files[i-1].number+1 {
			if err := r.printer.print(record{time: time.Now(), stderr: true, text: []byte(gapNotice)}); err != nil {
				return err
			}
		}
		if err := f.each(ctx, r.printer.print); err != nil {
			return err
		}
	}
	// The file before the newest stays open: a runtime may flush to it after it has made the next.
	r.drop(max(len(r.files)-2, 0))
	return nil
}

func (r *reader) follow(ctx context.Context, done <-chan struct{}) error {
	var changed <-chan struct{}
	watcher, unwatched := fswatch.New()
	if unwatched == nil {
		defer watcher.Close()
		changed = watcher.Changed()
	}
	// Until a file has been seen, the directories on the way to it may be missing too.
	for seen := false; ; {
		if unwatched == nil && !seen {
			seen = len(r.files) > 0
			unwatched = watcher.Follow(fswatch.Literal(r.path) + "*")
		}
		if err := r.drain(ctx); err != nil {
			return err
		}
		if idle := r.printer.opts.Idle; idle != nil {
			if err := idle(); err != nil {
				return err
			}
		}
		var poll <-chan time.Time
		if unwatched != nil {
			poll = time.After(pollInterval)
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-done:
			return r.drain(ctx)
		case <-changed:
		case <-poll:
		}
	}
}

// gapNotice stands for the files that came and went while a reader was behind.
const gapNotice = "\nberth: lines are missing here: the log was rotated faster than it was read\n"

// stampLayout is RFC 3339 with a fixed width.
const stampLayout = "2006-01-02T15:04:05.000000000Z07:00"

var errLimit = errors.New("the byte limit is reached")

type stream struct {
	to io.Writer
	// midLine is set after a partial record, and wanted if its line is being printed.
	midLine, wanted bool
}

type printer struct {
	opts           Options
	stdout, stderr stream
	written        int64
	buffer         []byte
}

func (p *printer) print(r record) error {
	s := &p.stdout
	if r.stderr {
		s = &p.stderr
	}
	out := p.buffer[:0]
	if !s.midLine {
		s.wanted = s.to != nil && !r.time.Before(p.opts.Since)
		if p.opts.Timestamps {
			out = append(r.time.AppendFormat(out, stampLayout), ' ')
		}
	}
	s.midLine = r.partial
	if !s.wanted {
		return nil
	}
	out = append(out, r.text...)
	p.buffer = out
	var full error
	if limit := p.opts.LimitBytes; limit != nil && int64(len(out)) >= *limit-p.written {
		out, full = out[:max(*limit-p.written, 0)], errLimit
	}
	p.written += int64(len(out))
	if _, err := s.to.Write(out); err != nil {
		return err
	}
	return full
}
