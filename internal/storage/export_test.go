//go:build root

package storage

import "context"

// Discard is the step of a drain that removes a logical volume.
func (e *Engine) Discard(ctx context.Context, group, name string) error {
	return e.lvm.Discard(ctx, group, name)
}
