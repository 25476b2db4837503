package file

import (
	"context"

	"berth.io/berth/internal/storage/ledger"
)

// WriteLabel makes a Ready volume's label say what its record does.
func (b Backend) WriteLabel(_ context.Context, v ledger.Volume) error {
	if _, err := b.Locate(v); err != nil {
		return err
	}
	return writeLabel(v)
}
