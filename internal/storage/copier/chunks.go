package copier

import (
	"bytes"
	"context"
	"fmt"
	"hash/maphash"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/blockdev"
)

const (
	leastChunk = 64 * units.Ki
	// mostChunks keeps the hashes within 16 MiB.
	mostChunks = 1 << 20
	// Each of the workers reads up to batchBytes of neighbouring chunks at once.
	workers    = 4
	batchBytes = units.Mi
)

// ChunkBytes returns the unit in which a volume of that size is compared and copied.
func ChunkBytes(size int64) int64 {
	chunk := int64(leastChunk)
	for size > chunk*mostChunks {
		chunk *= 2
	}
	return chunk
}

// sum is a chunk's hash. That of zeros is zero.
type sum [2]uint64

// chunks knows what the sink has of each chunk, and which are due to be read again.
type chunks struct {
	Copy
	chunk int64
	seeds [2]maphash.Seed
	sums  []sum
	due   []bool
	// dueCount is how many are due.
	dueCount int64
	// memory is a mapping, which has the alignment that direct I/O needs. It is cut into the buffers.
	memory  []byte
	buffers chan []byte
	// done and spent are the bytes read so far, and how long that took.
	done  int64
	spent time.Duration
}

func newChunks(c Copy) (*chunks, error) {
	chunk := ChunkBytes(c.Size)
	count, batch := (c.Size+chunk-1)/chunk, int(max(chunk, batchBytes))
	memory, err := unix.Mmap(-1, 0, workers*batch, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE)
	if err != nil {
		return nil, fmt.Errorf("allocate a buffer: %w", err)
	}
	buffers := make(chan []byte, workers)
	for i := range workers {
		buffers <- memory[i*batch : (i+1)*batch]
	}
	return &chunks{
		Copy: c, chunk: chunk, seeds: [2]maphash.Seed{maphash.MakeSeed(), maphash.MakeSeed()},
		sums: make([]sum, count), due: make([]bool, count), memory: memory, buffers: buffers,
	}, nil
}

func (c *chunks) close() { _ = unix.Munmap(c.memory) } // It is a whole mapping.

func (c *chunks) dueBytes() int64 { return c.dueCount * c.chunk }

// estimate returns how long what is due would take at the rate so far.
func (c *chunks) estimate() time.Duration {
	if c.done == 0 {
		return 0
	}
	return time.Duration(float64(c.spent) * float64(c.dueBytes()) / float64(c.done))
}

func (c *chunks) mark(span blockdev.Span) {
	end := min(span.Offset+span.Length, c.Size)
	for i := span.Offset / c.chunk; span.Offset < end && i*c.chunk < end; i++ {
		if !c.due[i] {
			c.due[i] = true
			c.dueCount++
		}
	}
}

// markSent marks all that the sink has, which may be a hole in the source by now.
func (c *chunks) markSent() {
	for i, sent := range c.sums {
		if sent != (sum{}) {
			c.mark(blockdev.Span{Offset: int64(i) * c.chunk, Length: c.chunk})
		}
	}
}

// send reads the chunks that are due, and writes those that differ from the sink's. It starts on none after a deadline that is not zero.
func (c *chunks) send(ctx context.Context, deadline time.Time) error {
	start := time.Now()
	group, running := errgroup.WithContext(ctx)
	for next := 0; c.dueCount > 0 && running.Err() == nil && (deadline.IsZero() || time.Now().Before(deadline)); {
		c.Progress(c.done, c.done+c.dueBytes())
		buffer := <-c.buffers
		for !c.due[next] {
			next++
		}
		first := next
		for ; next < len(c.due) && c.due[next] && int64(next-first)*c.chunk < int64(len(buffer)); next++ {
			c.due[next] = false
			c.dueCount--
		}
		length := min(int64(next)*c.chunk, c.Size) - int64(first)*c.chunk
		c.done += length
		group.Go(func() error {
			defer func() { c.buffers <- buffer }()
			return c.sendBatch(first, buffer[:length])
		})
	}
	if err := group.Wait(); err != nil {
		return err
	}
	c.spent += time.Since(start)
	c.Progress(c.done, c.done+c.dueBytes())
	return ctx.Err()
}

// sendBatch handles neighbouring chunks, which no other goroutine has.
func (c *chunks) sendBatch(first int, batch []byte) error {
	base, size := int64(first)*c.chunk, int64(len(batch))
	if _, err := c.From.ReadAt(batch, base); err != nil {
		return fmt.Errorf("at byte %d: %w", base, err)
	}
	// The changed chunks from unsent on are written together, at the next one that is not changed.
	for unsent, at := int64(0), int64(0); unsent < size; at += c.chunk {
		if at < size && c.changed(first+int(at/c.chunk), batch[at:min(at+c.chunk, size)]) {
			continue
		}
		if unsent < at {
			if _, err := c.To.WriteAt(batch[unsent:min(at, size)], base+unsent); err != nil {
				return fmt.Errorf("at byte %d: %w", base+unsent, err)
			}
		}
		unsent = at + c.chunk
	}
	return nil
}

// changed notes a chunk's new hash, and says whether it had another.
func (c *chunks) changed(i int, data []byte) bool {
	var now sum
	if data[0] != 0 || !bytes.Equal(data[1:], data[:len(data)-1]) {
		now = sum{maphash.Bytes(c.seeds[0], data), maphash.Bytes(c.seeds[1], data)}
	}
	was := c.sums[i]
	c.sums[i] = now
	return now != was
}
