package copier

import (
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/host/blockdev"
)

// File is a Source or a Sink in a regular file or on a block device.
type File struct{ *os.File }

// Direct makes f bypass the page cache. A device's cache knows nothing of what a filesystem has
// written, and a copy would push out what others have there. A filesystem that has no direct I/O
// keeps its cache, which a loop device over the file then uses too.
func Direct(f *os.File) (File, error) {
	if _, err := unix.FcntlInt(f.Fd(), unix.F_SETFL, unix.O_DIRECT); err != nil && !errors.Is(err, unix.EINVAL) {
		return File{}, files.PathError("use direct I/O on", f.Name(), err)
	}
	return File{f}, nil
}

// Extents leaves out a file's holes, and its blocks that are allocated and were never written. A device has neither.
func (f File) Extents(visit func(blockdev.Span)) error {
	info, err := f.Stat()
	if err != nil {
		return err
	}
	if !info.Mode().IsRegular() {
		size, err := f.Seek(0, io.SeekEnd)
		visit(blockdev.Span{Length: size})
		return err
	}
	for end := int64(0); ; {
		start, err := f.Seek(end, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) {
			return nil
		}
		if err == nil {
			end, err = f.Seek(start, unix.SEEK_HOLE)
		}
		if err != nil {
			return err
		}
		visit(blockdev.Span{Offset: start, Length: end - start})
	}
}

// SectorBytes returns a device's logical sector size, or zero for a regular file.
func (f File) SectorBytes() uint32 {
	bytes, _ := unix.IoctlGetUint32(int(f.Fd()), unix.BLKSSZGET) // A file refuses.
	return bytes
}
