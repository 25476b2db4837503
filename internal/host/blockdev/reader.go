package blockdev

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"slices"

	"golang.org/x/sys/unix"
)

const (
	mebibyte = 1 << 20
	// A sample is the first sampleBytes of up to sampleCount evenly spaced
	// mebibytes, which a spinning disk reads in about two seconds.
	sampleBytes = 64 << 10
	sampleCount = 256
)

// Reader reads a device's medium, not the page cache. It makes no claim, so it
// keeps nobody from mounting the device, and works on one that is mounted.
type Reader struct {
	file *os.File
	size int64
	// buffer is a mapping, which has the alignment that direct reads need.
	buffer []byte
}

// OpenReader fails with ErrChanged, among other errors.
func OpenReader(node Node) (_ *Reader, err error) {
	if number, ok := NumberAt(node.Path); !ok || number != node.Number {
		return nil, fmt.Errorf("%s is not block device %v, so it is %w", node.Path, node.Number, ErrChanged)
	}
	file, err := os.OpenFile(node.Path, unix.O_RDONLY|unix.O_DIRECT, 0)
	if err != nil {
		return nil, err
	}
	var size uint64
	if err := errors.Join(verify(file, node), ioctl(file, unix.BLKGETSIZE64, &size)); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	buffer, err := unix.Mmap(-1, 0, mebibyte, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("allocate a buffer: %w", err), file.Close())
	}
	return &Reader{file, int64(size), buffer}, nil
}

// Close closes the device.
func (r *Reader) Close() error { return errors.Join(unix.Munmap(r.buffer), r.file.Close()) }

// Span is a range of whole sectors.
type Span struct{ Offset, Length int64 }

// Samples returns, in order, spans that are spread over the whole device. They
// depend on its size alone, and stored fingerprints rely on that.
func (r *Reader) Samples() []Span {
	mebibytes := r.size / mebibyte
	var starts []int64
	for i := range int64(sampleCount) {
		starts = append(starts, i*mebibytes/sampleCount)
	}
	// Programs favour round offsets near the start.
	for start := int64(1); start < mebibytes; start *= 2 {
		starts = append(starts, start)
	}
	slices.Sort(starts)
	var spans []Span
	for _, start := range slices.Compact(starts) {
		spans = append(spans, Span{start * mebibyte, min(sampleBytes, r.size)})
	}
	return spans
}

// Ends returns the device's first and last mebibyte.
func (r *Reader) Ends() (head, tail Span) {
	length := min(mebibyte, r.size)
	return Span{0, length}, Span{r.size - length, length}
}

// Data calls visit with each block of the spans that is not all zeros, until it
// returns false. A block is valid only during its call.
func (r *Reader) Data(spans []Span, visit func(offset int64, block []byte) bool) error {
	for _, span := range spans {
		for offset, end := span.Offset, min(span.Offset+span.Length, r.size); offset < end; offset += mebibyte {
			block := r.buffer[:min(mebibyte, end-offset)]
			if _, err := r.file.ReadAt(block, offset); err != nil {
				return fmt.Errorf("at byte %d: %w", offset, err)
			}
			if bytes.Count(block, []byte{0}) < len(block) && !visit(offset, block) {
				return nil
			}
		}
	}
	return nil
}

// FirstData returns the offset of the spans' first byte that is not zero.
func (r *Reader) FirstData(spans ...Span) (at int64, found bool, err error) {
	err = r.Data(spans, func(offset int64, block []byte) bool {
		at, found = offset+int64(slices.IndexFunc(block, func(b byte) bool { return b != 0 })), true
		return false
	})
	return at, found, err
}

// Around returns the mebibyte that an offset lies in.
func Around(offset int64) Span { return Span{offset - offset%mebibyte, mebibyte} }
