package logs

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"slices"
	"syscall"
	"time"
)

// file is an open log file, which may still grow or be renamed.
type file struct {
	handle   *os.File
	identity fs.FileInfo
	reader   *bufio.Reader
	// number is the one that the file has, or will have once it is rotated.
	number int
	// offset is where the last whole line ended, and pending is what has been read past it.
	offset  int64
	pending []byte
}

func open(path string) (*file, error) {
	handle, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	identity, err := handle.Stat()
	if err != nil {
		return nil, errors.Join(err, handle.Close())
	}
	return &file{handle: handle, identity: identity, reader: bufio.NewReaderSize(handle, 64<<10)}, nil
}

func closeAll(files []*file) {
	for _, f := range files {
		_ = f.handle.Close() // It was only read.
	}
}

func (f *file) is(other *file) bool { return os.SameFile(f.identity, other.identity) }

func (f *file) deleted() bool {
	info, err := f.handle.Stat()
	return err == nil && info.Sys().(*syscall.Stat_t).Nlink == 0
}

func (f *file) seek(offset int64) error {
	_, err := f.handle.Seek(offset, io.SeekStart)
	f.reader.Reset(f.handle)
	f.offset, f.pending = offset, nil
	return err
}

// each visits the records that have been written whole since the last call.
// It passes over lines that are not records, such as a power cut leaves.
func (f *file) each(ctx context.Context, visit func(record) error) error {
	for ctx.Err() == nil {
		chunk, err := f.reader.ReadSlice('\n')
		f.pending = append(f.pending, chunk...)
		switch {
		case errors.Is(err, bufio.ErrBufferFull):
			continue
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return err
		}
		line := f.pending
		f.offset, f.pending = f.offset+int64(len(line)), line[:0]
		if r, ok := parse(line); ok {
			if err := visit(r); err != nil {
				return err
			}
		}
	}
	return ctx.Err()
}

// openAll opens the log's files, oldest first, with no gap between them.
func openAll(path string) ([]*file, error) {
	for {
		files, err := tryOpenAll(path)
		if err == nil {
			return files, nil
		}
		closeAll(files)
		if !errors.Is(err, errMoved) {
			return nil, err
		}
	}
}

var errMoved = errors.New("a rotation moved the file")

func tryOpenAll(path string) (files []*file, err error) {
	// The live file is opened first, so that if it is rotated meanwhile, the listing shows it.
	live, err := open(path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	if live != nil {
		defer func() {
			if slices.ContainsFunc(files, live.is) {
				closeAll([]*file{live})
			} else {
				if live.number = 1; len(files) > 0 {
					live.number += files[len(files)-1].number
				}
				files = append(files, live)
			}
		}()
	}
	numbers, err := rotations(path)
	for _, n := range numbers {
		f, err := open(rotated(path, n))
		if err != nil {
			if _, err := os.Lstat(rotated(path, n)); errors.Is(err, fs.ErrNotExist) {
				return files, errMoved
			}
			return files, err
		}
		f.number, files = n, append(files, f)
	}
	return files, err
}

// openAfter opens the log's files that are newer than last.
func openAfter(path string, last *file) ([]*file, error) {
	if live, err := os.Stat(path); err == nil && os.SameFile(live, last.identity) {
		return nil, nil
	}
	// Files are deleted oldest first, so all that outlive last are newer.
	deleted := last.deleted()
	files, err := openAll(path)
	if err != nil || deleted {
		return files, err
	}
	i := slices.IndexFunc(files, last.is)
	if i < 0 {
		closeAll(files)
		if last.deleted() {
			return openAll(path)
		}
		return nil, nil // It is being renamed.
	}
	closeAll(files[:i+1])
	return files[i+1:], nil
}

// seekTail positions the files at the start of their last n lines, and returns
// how many files lie wholly before that.
func seekTail(ctx context.Context, files []*file, n int64) (skipped int, err error) {
	sawLast := false
	for i, f := range slices.Backward(files) {
		var ends []int64 // where this file's last n+1 lines end
		unfinished := false
		err := f.each(ctx, func(r record) error {
			if unfinished = r.partial; !r.partial {
				if ends = append(ends, f.offset); int64(len(ends))-1 > n {
					ends = ends[1:]
				}
			}
			return nil
		})
		if err != nil {
			return 0, err
		}
		if unfinished && !sawLast {
			ends = append(ends, f.offset)
		}
		sawLast = sawLast || len(ends) > 0
		if lines := int64(len(ends)); lines > n {
			return i, f.seek(ends[lines-n-1])
		}
		n -= int64(len(ends))
		if err := f.seek(0); err != nil {
			return 0, err
		}
	}
	return 0, nil
}

// record is one line of a log file: "TIME STREAM TAGS TEXT\n".
type record struct {
	time   time.Time
	stderr bool
	// partial means that the stream's next record continues the container's line.
	partial bool
	// text ends in a newline unless the record is partial.
	text []byte
}

// parse reads a line, with its newline. The record's text is part of line.
func parse(line []byte) (r record, ok bool) {
	space := []byte{' '}
	stamp, rest, _ := bytes.Cut(line, space)
	stream, rest, _ := bytes.Cut(rest, space)
	tags, text, _ := bytes.Cut(rest, space)
	if !bytes.HasSuffix(text, []byte{'\n'}) || r.time.UnmarshalText(stamp) != nil {
		return record{}, false
	}
	if r.stderr = string(stream) == "stderr"; !r.stderr && string(stream) != "stdout" {
		return record{}, false
	}
	first, _, _ := bytes.Cut(tags, []byte{':'})
	if r.partial = string(first) == "P"; r.partial {
		text = text[:len(text)-1]
	}
	r.text = text
	return r, true
}
