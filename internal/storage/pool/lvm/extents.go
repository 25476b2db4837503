package lvm

import (
	"log/slog"

	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
)

// thinBytes is an open thin volume, which knows where it has no blocks.
type thinBytes struct {
	pool.Bytes
	client Client
	log    *slog.Logger
	volume ledger.Volume
	device blockdev.Number
}

// Extents implements copier.Source. If the thin pool cannot say what is mapped, that is all of the device.
func (t thinBytes) Extents(visit func(blockdev.Span)) error {
	if err := t.mapped(visit); err != nil {
		t.log.Warn("cannot list a thin volume's blocks, so all of it is read", "volume", t.volume.Name, "error", err)
		return t.Bytes.Extents(visit)
	}
	return nil
}

func (t thinBytes) mapped(visit func(blockdev.Span)) error {
	b, group := t.client, t.volume.LVM.Group
	thin := b.Group(group).Volumes[t.volume.LVM.Name].ThinPool
	release, err := b.Reports.dumps.Lock(b.Life, group+"/"+thin)
	if err != nil {
		return err
	}
	defer release()
	return b.kernel().Mapped(b.Life, group, thin, t.device, visit)
}

// releaseMetadata drops the snapshot of a thin pool's metadata that a crash has left.
func (s *session) releaseMetadata(thin string) {
	if release, busy := s.backend.Reports.dumps.Try(s.Name + "/" + thin); busy == nil {
		defer release()
		_ = s.tool.ReleaseMetadata(s.Name, thin) // A pool that refuses has a fault, which is reported as its own.
	}
}
