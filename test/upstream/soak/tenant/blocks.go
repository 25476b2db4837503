package main

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
)

const (
	blockBytes = 4096
	// slots is how many blocks are written in turn. They include the first and the last.
	slots = 32
	// A block has its write's number, its owner's name, noise, and the checksum of those.
	nameAt, noiseAt, sumAt = 8, 72, blockBytes - sha256.Size
)

// finding is a broken promise, as opposed to an error that a fault may cause.
type finding string

func (f finding) Error() string { return string(f) }

// layout says what an owner's disk holds after each of its writes, which count from 1.
type layout struct {
	owner  string
	blocks int
}

func (l layout) blockOf(write uint64) int { return int(write%slots) * (l.blocks - 1) / (slots - 1) }

// content returns zeros for write 0.
func (l layout) content(write uint64) []byte {
	block := make([]byte, blockBytes)
	if write == 0 {
		return block
	}
	binary.BigEndian.PutUint64(block, write)
	copy(block[nameAt:noiseAt], l.owner)
	_, _ = rand.NewChaCha8(sha256.Sum256(block[:noiseAt])).Read(block[noiseAt:sumAt]) // It never fails.
	sum := sha256.Sum256(block[:sumAt])
	copy(block[sumAt:], sum[:])
	return block
}

// verify judges one block. The write after the synced one may have landed too.
func (l layout) verify(index int, block []byte, synced uint64) error {
	var want uint64
	for write := synced; write > 0 && write+slots > synced; write-- {
		if l.blockOf(write) == index {
			want = write
		}
	}
	if bytes.Equal(block, l.content(want)) || l.blockOf(synced+1) == index && bytes.Equal(block, l.content(synced+1)) {
		return nil
	}
	write, owner := binary.BigEndian.Uint64(block), string(bytes.TrimRight(block[nameAt:noiseAt], "\x00"))
	switch {
	case bytes.Equal(block, l.content(0)):
		return finding(fmt.Sprintf("a synced write is lost: block %d has zeros, not write %d", index, want))
	case !bytes.Equal(block, layout{owner: owner}.content(write)):
		return finding(fmt.Sprintf("another's bytes: block %d starts with %q, not write %d", index, block[:32], want))
	case owner != l.owner:
		return finding(fmt.Sprintf("another's bytes: block %d has write %d of %s", index, write, owner))
	}
	return finding(fmt.Sprintf("a synced write is lost: block %d has write %d, not %d", index, write, want))
}
