package volumes

import (
	"cmp"
	"context"
	"fmt"
	"os"

	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/ledger"
)

// Temporary is a temporary snapshot that is open to be read.
type Temporary struct {
	ledger.Volume
	// Device has its bytes, which for an encrypted one are its ciphertext.
	Device      *os.File
	SectorBytes uint32
	release     func()
}

// OpenTemporary gives a temporary snapshot a device. No other is ever opened so, since mounting replays a journal into it.
func (m *Manager) OpenTemporary(ctx context.Context, name string) (*Temporary, error) {
	unlock, err := m.locks.Lock(ctx, name)
	if err != nil {
		return nil, err
	}
	defer unlock()
	v := m.Ledger.State().Volumes.Get(name)
	if v.Phase != ledger.Ready || !v.Model("").Temporary() {
		return nil, fmt.Errorf("temporary snapshot %q: %w", name, model.ErrNotFound)
	}
	bytes, err := m.pools.Of(v).Open(ctx, v, blockdev.ReadOnly)
	if err != nil {
		return nil, err
	}
	defer bytes.Close()
	t := &Temporary{Volume: v, SectorBytes: sectorOf(v, bytes)}
	var path string
	if path, t.release, err = m.pools.Of(v).Attach(ctx, v); err != nil {
		return nil, err
	}
	if !v.Encrypted {
		err = filesystem.RenewIdentity(v.FSType, path)
	}
	if err == nil {
		t.Device, err = os.Open(path)
	}
	if err != nil {
		t.release()
		return nil, err
	}
	return t, nil
}

// Mount mounts its filesystem, from which nothing can be run.
func (t *Temporary) Mount(target string) error {
	return filesystem.Mount(t.Device.Name(), target, t.FSType, []string{"ro", "nodev", "nosuid", "noexec"})
}

// Close comes before DropTemporary.
func (t *Temporary) Close() {
	_ = t.Device.Close() // It was only read.
	t.release()
}

// DropTemporary erases a temporary snapshot, if there is one of that name.
func (m *Manager) DropTemporary(ctx context.Context, name string) error {
	v := m.Ledger.State().Volumes.Get(name)
	if !v.Model("").Temporary() {
		return nil
	}
	if v.Phase != ledger.Ready {
		return m.Delete(ctx, name)
	}
	detached := m.pools.Of(v).Detach(v)
	return cmp.Or(m.Delete(ctx, name), detached)
}
