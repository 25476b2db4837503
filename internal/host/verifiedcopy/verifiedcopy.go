// Package verifiedcopy copies a directory tree or a block device that nothing is
// writing, syncs the copy, and compares the two by reading both again. It never
// writes to the source, follows a symbolic link, or replaces a file.
package verifiedcopy

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/units"
)

const chunkBytes = units.Mi

// Totals is what a copy was found to hold.
type Totals struct {
	// Files counts all that is not a directory.
	Files int `json:"files"`
	// Bytes includes holes, and counts a file with several names once.
	Bytes int64 `json:"bytes"`
}

// Stage is a part of the work.
type Stage string

// The stages, in order.
const (
	Copying   Stage = "copied"
	Comparing Stage = "compared"
)

// Progress is told, often and never twice at once, how many bytes a stage has done.
type Progress func(stage Stage, bytes int64)

// Difference is the first way in which a copy was found not to match its source.
type Difference struct {
	// Path is relative to the top of the tree, and empty for a device.
	Path string
	What string
}

func (d *Difference) Error() string {
	if d.Path == "" {
		return "the copy differs in its " + d.What
	}
	return fmt.Sprintf("the copy of %q differs in its %s", d.Path, d.What)
}

// comparison reads pairs of files side by side.
type comparison struct {
	Totals
	progress  Progress
	want, got []byte
}

func newComparison(progress Progress) *comparison {
	return &comparison{progress: progress, want: make([]byte, chunkBytes), got: make([]byte, chunkBytes)}
}

// read returns the chunk at offset of each file, which must both reach end.
func (c *comparison) read(ctx context.Context, source, target *os.File, offset, end int64) (want, got []byte, err error) {
	length := min(chunkBytes, end-offset)
	want, got = c.want[:length], c.got[:length]
	if err := ctx.Err(); err != nil {
		return nil, nil, err
	}
	if _, err := source.ReadAt(want, offset); err != nil {
		return nil, nil, fmt.Errorf("%s at byte %d: %w", source.Name(), offset, err)
	}
	if _, err := target.ReadAt(got, offset); err != nil {
		return nil, nil, fmt.Errorf("%s at byte %d: %w", target.Name(), offset, err)
	}
	return want, got, nil
}

// contents compares the first size bytes. What has been synced is read from the disk, not the page cache.
func (c *comparison) contents(ctx context.Context, path string, source, target *os.File, size int64) error {
	for _, file := range []*os.File{source, target} {
		if err := unix.Fadvise(int(file.Fd()), 0, 0, unix.FADV_DONTNEED); err != nil {
			return &os.PathError{Op: "drop the cache of", Path: file.Name(), Err: err}
		}
	}
	for offset := int64(0); offset < size; {
		// The copy went by the source's word on where its holes are, and filesystems have got that
		// wrong. So holes are read too, except those so long that it could take days.
		step := min(holeAt(source, offset, size), holeAt(target, offset, size))
		if step < units.Gi {
			want, got, err := c.read(ctx, source, target, offset, size)
			if err != nil {
				return err
			}
			if !bytes.Equal(want, got) {
				return &Difference{path, fmt.Sprintf("contents, within %s of byte %d", units.Bytes(chunkBytes), offset)}
			}
			step = int64(len(want))
		}
		offset, c.Bytes = offset+step, c.Bytes+step
		c.progress(Comparing, c.Bytes)
	}
	return nil
}

// holeAt returns how many bytes from offset are a hole, or zero if the file cannot say.
func holeAt(file *os.File, offset, size int64) int64 {
	data, err := file.Seek(offset, unix.SEEK_DATA)
	if errors.Is(err, unix.ENXIO) {
		return size - offset
	}
	if err != nil {
		return 0
	}
	return min(data, size) - offset
}

// Device copies a block device over the start of another, and verifies the result.
// It writes only the chunks that differ, so a thin target stays thin.
func Device(ctx context.Context, from, to string, progress Progress) (Totals, error) {
	source, size, err := openDevice(from, os.O_RDONLY)
	if err != nil {
		return Totals{}, err
	}
	defer source.Close()
	target, room, err := openDevice(to, os.O_RDWR)
	if err != nil {
		return Totals{}, err
	}
	defer target.Close()
	if size == 0 {
		return Totals{}, ErrEmpty
	}
	if room < size {
		return Totals{}, fmt.Errorf("the old device has %s, and the new one only %s: %w", units.Exact(size), units.Exact(room), unix.ENOSPC)
	}
	c := newComparison(progress)
	for offset := int64(0); offset < size; offset += chunkBytes {
		want, got, err := c.read(ctx, source, target, offset, size)
		if err == nil && !bytes.Equal(want, got) {
			_, err = target.WriteAt(want, offset)
		}
		if err != nil {
			return Totals{}, err
		}
		progress(Copying, offset+int64(len(want)))
	}
	if err := target.Sync(); err != nil {
		return Totals{}, err
	}
	err = c.contents(ctx, "", source, target, size)
	return c.Totals, err
}

func openDevice(path string, flags int) (*os.File, int64, error) {
	file, err := os.OpenFile(path, flags, 0)
	if err != nil {
		return nil, 0, err
	}
	size, err := file.Seek(0, io.SeekEnd)
	if err != nil {
		return nil, 0, errors.Join(err, file.Close())
	}
	return file, size, nil
}
