package writetrack

// Overlook makes it as if the kernel had skipped the program for the only completion since the last Take.
func (t *Tracker) Overlook(bytes int64) { t.probe.overlook(bytes) }

// OverlookQueued does the same for a write being queued.
func (t *Tracker) OverlookQueued(bytes int64) { t.fallback.overlook(bytes) }

func (p *probe) overlook(bytes int64) {
	p.count().Add(uint64(-bytes / sectorBytes))
	p.take(func(int, uint64) {})
}
