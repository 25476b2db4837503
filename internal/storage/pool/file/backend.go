package file

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/copier"
	"berth.io/berth/internal/storage/disks"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
)

// Pool implements pool.ResizableBackend. One with only its Directories can only Look.
type Pool struct {
	images
	disks.Env
	Directories *Directories
	// Volumes is set once, before Run.
	Volumes pool.Volumes
	// holes has the bytes that each sparse image lacked at Run's last look, and is nil without Run.
	holes atomic.Pointer[map[string]int64]
}

// New returns the file pools of a node.
func New(manager *disks.Manager, directories *Directories) *Pool {
	return &Pool{images: directories.images(manager.Ledger.State), Env: manager.Env, Directories: directories}
}

func (d *Directories) images(state func() ledger.State) images {
	return images{func(directory string) error { return d.checkDirectory(directory, state().Volumes) }, &d.loops}
}

// Create implements pool.Backend.
func (p *Pool) Create(ctx context.Context, v ledger.Volume) error {
	return p.make(&v, func(draft *os.File) error { return pool.Format(ctx, v, draft.Name()) })
}

func (p *Pool) make(v *ledger.Volume, fill func(draft *os.File) error) error {
	// The volume may be all there in a directory that is away.
	if err := p.checkDirectory(v.Directory); err != nil {
		return pool.Retry{Err: err}
	}
	err := p.Directories.markDirectory(v.Directory, p.Ledger.State().Volumes)
	if err == nil {
		err = create(v, fill)
	}
	if err != nil && !errors.Is(err, fs.ErrExist) && vacant(*v) != nil {
		return pool.Retry{Err: err} // The image is finished, and only needs syncing again.
	}
	return err
}

// Finished implements pool.Backend.
func (p *Pool) Finished(v ledger.Volume) (bool, error) {
	return vacant(v) != nil, p.checkDirectory(v.Directory)
}

// Attach implements pool.Backend.
func (p *Pool) Attach(ctx context.Context, v ledger.Volume) (string, func(), error) {
	// The lock is taken twice, since only an image that is not open is known at once to have no loop device.
	image, err := p.excludeRepairer(v)
	if err != nil {
		return "", nil, err
	}
	_ = image.Close()
	_ = p.refill(v) // Holes keep nobody from their data: Check reports them, and the space stays counted.
	if err := p.unshareImage(ctx, v); err != nil {
		p.Log.Warn("a write to a volume may find its pool's filesystem full", "volume", v.Name, "error", err)
	}
	device, err := p.attach(v)
	if err != nil {
		return "", nil, err
	}
	if image, err = p.excludeRepairer(v); err != nil {
		return "", nil, errors.Join(err, device.Close())
	}
	if err := p.disableDiscards(v); err != nil {
		p.Log.Warn("a volume's discards will free its space for a moment", "volume", v.Name, "error", err)
	}
	return device.Name(), func() { _ = errors.Join(device.Close(), image.Close()) }, nil // Neither was written.
}

// excludeRepairer keeps a filesystem from being staged while a person repairs its image
// under flock, until the result is closed. On a device, the repair programs' exclusive open does that.
func (p *Pool) excludeRepairer(v ledger.Volume) (*os.File, error) {
	if _, err := p.Locate(v); err != nil {
		return nil, err
	}
	image, err := os.Open(imagePath(v))
	if err == nil && v.FSType != "" && errors.Is(unix.Flock(int(image.Fd()), unix.LOCK_SH|unix.LOCK_NB), unix.EWOULDBLOCK) {
		return nil, errors.Join(fmt.Errorf("volume %q is %w: a repair has locked %s", v.Name, model.ErrInUse, image.Name()), image.Close())
	}
	return image, err
}

// Open implements pool.Backend.
func (p *Pool) Open(_ context.Context, v ledger.Volume, access blockdev.Access) (pool.Bytes, error) {
	image, err := p.Locate(v)
	if err != nil {
		return nil, err
	}
	f, err := os.OpenFile(image, int(access)|unix.O_NOFOLLOW, 0)
	if err != nil {
		return nil, err
	}
	direct, err := copier.Direct(f)
	if err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return p.ration(v, direct), nil
}

// Retain implements pool.Backend.
func (p *Pool) Retain(v ledger.Volume) (release func()) {
	if _, err := p.Device(v); err == nil {
		if _, release, err := pool.Attached(p.attach(v)); err == nil {
			return release
		}
	}
	return func() {}
}

// Detach implements pool.Backend.
func (p *Pool) Detach(v ledger.Volume) error {
	err := p.images.Detach(v)
	p.ResetLoops()
	_ = p.refill(v) // As in Attach.
	return err
}

// Disown implements pool.Backend. The volume stays until it is deleted.
func (*Pool) Disown(context.Context, ledger.Volume) error { return nil }

// Committed implements pool.Backend. A label is written before the commit that needs it.
func (p *Pool) Committed(_ context.Context, _, after ledger.Volume) error {
	_ = p.settle(after) // It keeps what it was promised until the next start.
	return nil
}
