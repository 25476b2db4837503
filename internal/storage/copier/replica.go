package copier

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"time"
)

// Store is a volume's bytes, to read and to write.
type Store interface {
	Source
	Sink
}

// Replica is the far end of a copy. It hashes what it is given, so that a source which has lost
// track can learn what need not be sent again, and can check at the end that both sides agree.
// Receive may be called from several goroutines, for different chunks. No other call overlaps any.
type Replica struct {
	table
	buffers
	store Store
}

// NewReplica returns the Replica of a source of that size. Unless the store is blank, it is read in full.
func NewReplica(ctx context.Context, store Store, size int64, key string, blank bool) (*Replica, error) {
	c, err := newChunks(Copy{From: store, Size: size, Key: key, Progress: func(int64, int64) {}})
	if err != nil {
		return nil, err
	}
	if !blank {
		err = c.hashAll(ctx)
	}
	if err != nil {
		c.close()
		return nil, err
	}
	return &Replica{c.table, c.buffers, store}, nil
}

// Receive stores whole chunks that it reads from data.
func (r *Replica) Receive(data io.Reader, offset, length int64) error {
	buffer := <-r.free
	defer func() { r.free <- buffer }()
	if offset < 0 || offset%r.chunk != 0 || length <= 0 || length > min(int64(len(buffer)), r.size-offset) || length%r.chunk != 0 && offset+length != r.size {
		return fmt.Errorf("%d bytes at byte %d are not whole chunks of the volume", length, offset)
	}
	if _, err := io.ReadFull(data, buffer[:length]); err != nil {
		return err
	}
	_, err := r.store.WriteAt(buffer[:length], offset)
	for at := int64(0); at < length; at += r.chunk {
		i := int((offset + at) / r.chunk)
		if r.note(i, buffer[at:min(at+r.chunk, length)]); err != nil {
			r.sums[i] = unknown
		}
	}
	return err
}

// Sums returns what Copy.Has and Session.Resume read.
func (r *Replica) Sums() io.Reader { return bytes.NewReader(r.bytes()) }

// Digest returns that of what it has.
func (r *Replica) Digest() Digest { return r.digest() }

// Close frees its memory, and leaves the store open.
func (r *Replica) Close() { r.close() }

// ReadDigest reads all of a source that nothing writes to. It needs a Copy's From, Size, Key and Progress.
func (c Copy) ReadDigest(ctx context.Context) (Digest, error) {
	chunks, err := newChunks(c)
	if err != nil {
		return "", err
	}
	defer chunks.close()
	err = chunks.hashAll(ctx)
	return chunks.digest(), err
}

func (c *chunks) hashAll(ctx context.Context) error {
	if err := c.markAll(); err != nil {
		return err
	}
	return c.send(ctx, nowhere{}, time.Time{})
}

type nowhere struct{}

func (nowhere) WriteAt(data []byte, _ int64) (int, error) { return len(data), nil }
func (nowhere) Sync() error                               { return nil }
