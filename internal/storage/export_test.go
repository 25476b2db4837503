package storage

// HoldVolume keeps every change from a volume, as a slow call would, until release.
func (c *Core) HoldVolume(name string) (release func()) {
	release, _ = c.volumeLocks.try(name)
	return release
}
