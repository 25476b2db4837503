package storage

import "context"

// HoldVolume keeps every change from a volume, as a slow call would, until release.
func (c *Core) HoldVolume(name string) (release func()) {
	release, _ = c.volumeLocks.Try(name)
	return release
}

// Discard is the step of a drain that removes a logical volume.
func (c *Core) Discard(ctx context.Context, group, name string) error {
	return c.backends.lvm.Discard(ctx, group, name)
}
