package copier

import (
	"context"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/blockdev"
)

const (
	// Each of the workers reads up to batchBytes of neighbouring chunks at once.
	workers    = 4
	batchBytes = units.Mi
)

// buffers are what the workers read into. They are cut from a mapping, which has the alignment that direct I/O needs.
type buffers struct {
	memory []byte
	free   chan []byte
}

func newBuffers(chunk int64) (buffers, error) {
	batch := int(max(chunk, batchBytes))
	memory, err := unix.Mmap(-1, 0, workers*batch, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE)
	if err != nil {
		return buffers{}, fmt.Errorf("allocate a buffer: %w", err)
	}
	b := buffers{memory, make(chan []byte, workers)}
	for i := range workers {
		b.free <- memory[i*batch : (i+1)*batch]
	}
	return b, nil
}

func (b buffers) close() { _ = unix.Munmap(b.memory) } // It is a whole mapping.

// chunks knows what the sink has of each chunk, and which are due to be read again.
type chunks struct {
	table
	buffers
	from     Source
	progress func(doneBytes, totalBytes int64)
	due      []bool
	// dueCount is how many are due.
	dueCount int64
	// done and spent are the bytes read so far, and how long that took.
	done  int64
	spent time.Duration
}

func newChunks(c Copy) (*chunks, error) {
	t, err := newTable(c.Size, c.Key)
	if err != nil {
		return nil, err
	}
	b, err := newBuffers(t.chunk)
	return &chunks{table: t, buffers: b, from: c.From, progress: c.Progress, due: make([]bool, len(t.sums))}, err
}

func (c *chunks) dueBytes() int64 { return c.dueCount * c.chunk }

// estimate returns how long what is due would take at the rate so far.
func (c *chunks) estimate() time.Duration {
	if c.done == 0 {
		return 0
	}
	return time.Duration(float64(c.spent) * float64(c.dueBytes()) / float64(c.done))
}

func (c *chunks) mark(span blockdev.Span) {
	end := min(span.Offset+span.Length, c.size)
	for i := span.Offset / c.chunk; span.Offset < end && i*c.chunk < end; i++ {
		c.markChunk(int(i))
	}
}

func (c *chunks) markChunk(i int) {
	if !c.due[i] {
		c.due[i] = true
		c.dueCount++
	}
}

// markAll marks all that the source has, and all that the sink has, which may be a hole in the source by now.
func (c *chunks) markAll() error {
	for i, sent := range c.sums {
		if sent != (sum{}) {
			c.markChunk(i)
		}
	}
	return c.from.Extents(c.mark)
}

// send reads the chunks that are due, and writes those that differ from the sink's. It starts on none
// after a deadline that is not zero. Those that it fails to read or write stay due.
func (c *chunks) send(ctx context.Context, to Sink, deadline time.Time) error {
	var failed sync.Map
	start := time.Now()
	group, running := errgroup.WithContext(ctx)
	for next := 0; c.dueCount > 0 && running.Err() == nil && (deadline.IsZero() || time.Now().Before(deadline)); {
		c.progress(c.done, c.done+c.dueBytes())
		buffer := <-c.free
		for !c.due[next] {
			next++
		}
		first := next
		for ; next < len(c.due) && c.due[next] && int64(next-first)*c.chunk < int64(len(buffer)); next++ {
			c.due[next] = false
			c.dueCount--
		}
		span := blockdev.Span{Offset: int64(first) * c.chunk, Length: min(int64(next)*c.chunk, c.size) - int64(first)*c.chunk}
		c.done += span.Length
		group.Go(func() error {
			defer func() { c.free <- buffer }()
			err := c.sendBatch(to, first, buffer[:span.Length])
			if err != nil {
				failed.Store(span, true)
			}
			return err
		})
	}
	err := group.Wait()
	for span := range failed.Range {
		c.mark(span.(blockdev.Span))
	}
	c.spent += time.Since(start)
	if c.progress(c.done, c.done+c.dueBytes()); err != nil {
		return err
	}
	return ctx.Err()
}

// sendBatch handles neighbouring chunks, which no other goroutine has.
func (c *chunks) sendBatch(to Sink, first int, batch []byte) error {
	base, size := int64(first)*c.chunk, int64(len(batch))
	if _, err := c.from.ReadAt(batch, base); err != nil {
		return fmt.Errorf("read at byte %d: %w", base, err)
	}
	// The changed chunks from unsent on are written together, at the next one that is not changed.
	for unsent, at := int64(0), int64(0); unsent < size; at += c.chunk {
		if at < size && c.note(first+int(at/c.chunk), batch[at:min(at+c.chunk, size)]) {
			continue
		}
		if unsent < at {
			if _, err := to.WriteAt(batch[unsent:min(at, size)], base+unsent); err != nil {
				for ; unsent < at; unsent += c.chunk {
					c.sums[first+int(unsent/c.chunk)] = unknown
				}
				return err
			}
		}
		unsent = at + c.chunk
	}
	return nil
}
