package copier

import (
	"context"
	"crypto/rand"
	"time"
)

// Over is Run for a source that nothing writes to, and a sink that is not blank. It reads
// what the sink has from old, and writes only the chunks that differ.
func (c Copy) Over(ctx context.Context, old Source) error {
	source := c.From
	c.From, c.Key = old, rand.Text()
	chunks, err := newChunks(c)
	if err != nil {
		return err
	}
	defer chunks.close()
	if err := chunks.hashAll(ctx); err != nil {
		return err
	}
	chunks.from = source
	if err := chunks.markAll(); err != nil {
		return err
	}
	if err := chunks.send(ctx, c.To, time.Time{}); err != nil {
		return err
	}
	return c.To.Sync()
}
