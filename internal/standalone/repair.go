package standalone

import (
	"context"
	"log/slog"
	"os"
	"path/filepath"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/storage"
)

// Repair is storage.Repair, with the stored Pools if a standalone node has ever had the root.
func (m Machine) Repair(ctx context.Context, log *slog.Logger) ([]storage.Mend, error) {
	var pools []v1alpha1.Pool
	if _, err := os.Stat(filepath.Join(m.Root, storeFile)); err == nil {
		objects, err := Stored(m.Root)
		if err != nil {
			return nil, err
		}
		pools = m.pools(objects)
	}
	return storage.Repair(ctx, storage.Config{Root: m.Root, NodeID: m.Name, Log: log}, pools)
}
