package file

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/copier"
	"berth.io/berth/internal/storage/disks"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
)

// A snapshot is never written again, so its image is sparse. While it is being made, its HeldBytes are
// promised to it as a volume's size is, and it gets more before it writes more. Afterwards they are what it has.

// reserveStep is how much more than it needs a snapshot asks for, so that few writes wait for the ledger.
const reserveStep = 64 * units.Mi

func sparse(v ledger.Volume) bool { return v.HeldBytes != 0 }

// takenBytes is what a volume takes of its Pool's size.
func takenBytes(v ledger.Volume) int64 {
	if sparse(v) {
		return v.HeldBytes
	}
	return v.PromisedBytes()
}

// heldFor returns the HeldBytes of a snapshot that has that much data.
func heldFor(v ledger.Volume, dataBytes int64) int64 {
	return placement.Demand{Snapshot: true, Bytes: v.SizeBytes, DataBytes: dataBytes}.FileBytes()
}

// allocatedBytes returns what the blocks of a file add up to, or zero if it is not there.
func allocatedBytes(file string) int64 {
	var stat unix.Stat_t
	if unix.Lstat(file, &stat) != nil {
		return 0
	}
	return stat.Blocks * 512
}

func dataBytes(f *os.File) (bytes int64, _ error) {
	err := copier.File{File: f}.Extents(func(span blockdev.Span) { bytes += span.Length })
	return bytes, err
}

// DataBytes implements pool.Measurable.
func (p *Pool) DataBytes(v ledger.Volume) (int64, error) {
	image, err := p.openSource(v)
	if err != nil {
		return 0, err
	}
	defer image.Close()
	return dataBytes(image)
}

// promise gives a snapshot that is being made room for that many bytes in all, and returns
// the room that it then has. It fails with a *placement.Misfit, among other errors.
func (p *Pool) promise(name string, bytes int64) (held int64, _ error) {
	err := p.Disks.Take(context.Background(), nil, func(view *disks.View) (err error) {
		v, exists := view.State.Volumes.Lookup(name)
		if !exists {
			return fmt.Errorf("snapshot %q: %w", name, model.ErrNotFound)
		}
		if held = v.HeldBytes; heldFor(v, bytes) <= held {
			return nil
		}
		capacity := p.look(view).exact(v.Pool)
		for _, held = range []int64{heldFor(v, bytes+reserveStep), heldFor(v, bytes)} {
			more := placement.Demand{Name: v.Name, ClaimName: "a further", Pool: v.Pool, Bytes: held - v.HeldBytes}
			if _, err = placement.Fit(capacity, placement.Request{Claims: []placement.Demand{more}}); err == nil {
				v.HeldBytes = held
				view.State.Volumes.Put(v)
				return nil
			}
		}
		return fmt.Errorf("the snapshot has more than %s of data, and %w", units.Bytes(v.HeldBytes), err)
	})
	return held, err
}

// settle records what a finished snapshot holds. It needs the snapshot's lock.
func (p *Pool) settle(v ledger.Volume) error {
	if !sparse(v) || v.Phase != ledger.Ready || v.Role == model.Incoming {
		return nil
	}
	image, missing := p.Locate(v)
	if held := heldFor(v, allocatedBytes(image)); missing == nil && held != v.HeldBytes {
		return p.Ledger.EditVolume(v.Name, func(v *ledger.Volume) { v.HeldBytes = held })
	}
	return nil
}

// rationed is the image of a snapshot that is being made. It takes no block that it has not been promised.
type rationed struct {
	copier.File
	pool   *Pool
	record ledger.Volume

	mu sync.Mutex
	// writing is the length of the writes that are under way.
	writing int64
}

// ration returns the Bytes through which a new volume is written.
func (p *Pool) ration(v ledger.Volume, f copier.File) pool.Bytes {
	if !sparse(v) {
		return f
	}
	return &rationed{File: f, pool: p, record: v}
}

func (r *rationed) WriteAt(data []byte, offset int64) (int, error) {
	length := int64(len(data))
	if err := r.begin(offset, length); err != nil {
		return 0, err
	}
	defer func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.writing -= length
	}()
	return r.File.WriteAt(data, offset)
}

func (r *rationed) begin(offset, length int64) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	var stat unix.Stat_t
	if err := unix.Fstat(int(r.Fd()), &stat); err != nil {
		return fmt.Errorf("measure %s: %w", r.Name(), err)
	}
	if need := stat.Blocks*512 + r.writing + length; heldFor(r.record, need) > r.record.HeldBytes && !r.filled(offset, length) {
		held, err := r.pool.promise(r.record.Name, need)
		// That ends a transfer, which tries again after any other failure.
		if _, full := errors.AsType[*placement.Misfit](err); full && r.record.Arriving() {
			return fmt.Errorf("%w copy: %w", model.ErrInvalid, err)
		} else if err != nil {
			return err
		}
		r.record.HeldBytes = held
	}
	r.writing += length
	return nil
}

// filled says whether a range has all its blocks already.
func (r *rationed) filled(offset, length int64) bool {
	hole, err := r.Seek(offset, unix.SEEK_HOLE)
	return err == nil && hole >= offset+length
}
