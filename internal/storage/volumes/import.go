package volumes

import (
	"context"
	"errors"
	"fmt"
	"io"

	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/archive"
	"berth.io/berth/internal/storage/jobs"
	"berth.io/berth/internal/storage/ledger"
)

// importSource is the Source of every imported volume.
const importSource = "import:stream"

// Import makes a new volume from an export, for a demand that its header has been fitted to. It is Ready only once the stream has proved
// whole, and the volume has been read back. After any failure, or the end of ctx, nothing is left. It closes stream to interrupt a read of from.
// It fails with model.ErrConflict if this node has a volume of that claim, with archive.ErrDamaged, or as Create does.
func (m *Manager) Import(ctx context.Context, demand placement.Demand, from *archive.Reader, stream io.Closer) (model.Volume, error) {
	claim := model.Binding{Namespace: demand.ClaimNamespace, Name: demand.ClaimName}
	release, busy := m.imports.Try(claim)
	if busy != nil {
		return model.Volume{}, fmt.Errorf("an import of claim %s %w", claim, model.ErrConflict)
	}
	defer release()
	for v := range m.Ledger.State().Volumes.All() {
		if v.Name == demand.Name || v.SnapshotAt == 0 && v.Phase != ledger.Deleting && v.ClaimNamespace == claim.Namespace && v.ClaimName == claim.Name {
			return model.Volume{}, fmt.Errorf("a volume of claim %s %w (%s), and is never overwritten; give the import another name", claim, model.ErrConflict, v.Name)
		}
	}
	demand.Source = importSource
	v, err := m.Populate(ctx, demand, func(ctx context.Context, blank Blank, progress jobs.Progress) (ledger.Due, error) {
		defer context.AfterFunc(ctx, func() { _ = stream.Close() })() // The read that it ends says why.
		return ledger.Due{Format: from.Encrypted, Permit: from.Unused, Identity: true, Fill: true}, blank.WriteImage(ctx, from.SizeBytes, from.Expand, progress)
	})
	if err != nil {
		err = errors.Join(err, m.Delete(context.WithoutCancel(ctx), demand.Name))
	}
	return v, err
}
