package volumes

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/copier"
	"berth.io/berth/internal/storage/jobs"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
)

// Content fills a new volume from outside the ledger, by one call of a Blank's methods, and returns what is then due in it.
type Content func(ctx context.Context, blank Blank, progress jobs.Progress) (ledger.Due, error)

// Populate is Create for a demand whose Source is placement.Outside. Until content has succeeded the volume is no
// more than an unfinished copy, which a failure or a crash undoes.
func (m *Manager) Populate(ctx context.Context, demand placement.Demand, content Content) (model.Volume, error) {
	m.contents.Store(demand.Name, content)
	defer func() {
		if findCopy(m.Jobs, demand.Name) == nil {
			m.contents.Delete(demand.Name)
		}
	}()
	return m.Create(ctx, demand)
}

// populate is copy for a source that is outside.
func (m *Manager) populate(ctx context.Context, v *ledger.Volume, progress jobs.Progress) error {
	backend := m.pools.Of(*v)
	// This is safe for any volume that is found finished after a crash.
	v.Due = ledger.Due{Format: v.Encrypted, Identity: true, Fill: true}
	return backend.Copy(ctx, *v, pool.Source{Progress: progress, Transfer: func(to copier.Sink) (_ ledger.Volume, err error) {
		content, given := m.contents.LoadAndDelete(v.Name)
		if !given {
			return *v, fmt.Errorf("nothing has its source %q", v.Source)
		}
		if v.Due, err = content.(Content)(ctx, Blank{to, *v, backend}, progress); err != nil {
			return *v, err
		}
		return *v, to.Sync()
	}})
}

// Blank is a new volume that reads as zeros.
type Blank struct {
	// Sink needs buffers that are aligned for direct I/O.
	copier.Sink
	Volume  ledger.Volume
	backend pool.Backend
}

// Path returns the file or device that it is, for now.
func (b Blank) Path() string { return b.Sink.(interface{ Name() string }).Name() }

// WriteFiles makes its filesystem, and calls fill with a way to mount that. It must be unmounted when fill returns.
func (b Blank) WriteFiles(ctx context.Context, fill func(mount func(target string) error) error) error {
	if b.Volume.FSType == "" || b.Volume.Encrypted {
		return fmt.Errorf("%w volume %q: it is raw or encrypted, and its source is files", model.ErrInvalid, b.Volume.Name)
	}
	device := b.Path()
	if err := pool.Format(ctx, b.Volume, device); err != nil {
		return err
	}
	if drafter, ok := b.backend.(pool.Drafter); ok {
		loop, err := drafter.AttachDraft(b.Volume)
		if err != nil {
			return err
		}
		defer loop.Close()
		device = loop.Name()
	}
	return fill(func(target string) error {
		return filesystem.Mount(device, target, b.Volume.FSType, []string{"nodev", "nosuid", "noexec"})
	})
}

// imageBuffer is how much of an image is written at once, and imageGrain the least that is left out for being zeros.
const (
	imageBuffer = 4 * units.Mi
	imageGrain  = 64 * units.Ki
)

// WriteImage gives it the first size bytes that produce writes, and reads them back from the disk.
func (b Blank) WriteImage(ctx context.Context, size int64, produce func(io.Writer) error, progress jobs.Progress) error {
	if size > b.Volume.SizeBytes {
		return fmt.Errorf("%w volume %q: %w", model.ErrInvalid, b.Volume.Name, &placement.TooSmall{Bytes: b.Volume.SizeBytes, SourceBytes: size})
	}
	buffer, err := unix.Mmap(-1, 0, int(imageBuffer), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE)
	if err != nil {
		return os.NewSyscallError("mmap", err)
	}
	defer func() { _ = unix.Munmap(buffer) }() // It is a whole mapping.
	from, to := io.Pipe()
	produced := make(chan error, 1)
	go func() {
		err := produce(to)
		to.CloseWithError(err)
		produced <- err
	}()
	written, err := eachBuffer(ctx, from, size, buffer, func(data []byte, offset int64) error {
		progress(offset, 2*size)
		return writeSparsely(b, data, offset)
	})
	if err == nil {
		_, err = io.Copy(io.Discard, from)
	}
	if from.CloseWithError(err); err != nil {
		<-produced //nolint:errcheck // It has the same cause.
		return err
	}
	if err := errors.Join(<-produced, b.Sync()); err != nil {
		return err
	}
	stored, err := pool.Direct(os.Open(b.Path()))
	if err != nil {
		return err
	}
	defer stored.Close()
	read, err := eachBuffer(ctx, io.NewSectionReader(stored, 0, size), size, buffer, func(_ []byte, offset int64) error { progress(size+offset, 2*size); return nil })
	if err == nil && read != written {
		err = errors.New("the volume does not read back as it was written")
	}
	return err
}

// eachBuffer reads size bytes, and returns their checksum.
func eachBuffer(ctx context.Context, from io.Reader, size int64, buffer []byte, visit func(data []byte, offset int64) error) (sum uint32, _ error) {
	for offset := int64(0); offset < size; offset += int64(len(buffer)) {
		data := buffer[:min(int64(len(buffer)), size-offset)]
		if _, err := io.ReadFull(from, data); errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
			return 0, fmt.Errorf("the image ends before its %d bytes", size)
		} else if err != nil {
			return 0, err
		}
		sum = crc32.Update(sum, crc32.MakeTable(crc32.Castagnoli), data)
		if err := errors.Join(ctx.Err(), visit(data, offset)); err != nil {
			return 0, err
		}
	}
	return sum, nil
}

// writeSparsely leaves out the grains that are zeros.
func writeSparsely(to io.WriterAt, data []byte, offset int64) error {
	for start, end := int64(0), int64(0); start < int64(len(data)); start = end + imageGrain {
		for end = start; end < int64(len(data)); end += imageGrain {
			if grain := data[end:min(end+imageGrain, int64(len(data)))]; grain[0] == 0 && bytes.Equal(grain[1:], grain[:len(grain)-1]) {
				break
			}
		}
		if end > start {
			if _, err := to.WriteAt(data[start:min(end, int64(len(data)))], offset+start); err != nil {
				return err
			}
		}
	}
	return nil
}
