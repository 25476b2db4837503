// Package journal takes a standby from one moment of its source to the next, and never leaves it in between. It knows
// no pool and no ledger, and never decides whether a refresh is to be taken.
//
// The changed chunks are written to the journal, and Prepare makes them durable. Until Commit they can be dropped, and
// after it Apply copies them to the standby, again from the start if a crash interrupts it.
package journal

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sync/errgroup"

	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/storage/copier"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/transfer"
)

// A journal has its state twice, then a slot for each chunk, and then the index of the slots.
const (
	blockBytes = 4096
	firstSlot  = 2 * blockBytes
	// An entry of the index is a chunk's number and its checksum.
	entryBytes = 8

	workers    = 4
	batchBytes = units.Mi
)

// ErrDamaged means that a refresh cannot be read back as it was written.
var ErrDamaged = errors.New("its journal is damaged")

// Room is where a journal is kept. It is read and written from several goroutines, in whole blocks from aligned memory.
type Room interface {
	io.ReaderAt
	copier.Sink
	// Reserve makes it at least that large.
	Reserve(bytes int64) error
}

// Moment describes a standby's content.
type Moment struct {
	transfer.Round
	SizeBytes int64      `json:"sizeBytes"`
	Due       ledger.Due `json:"due,omitzero"`
	// Digest was made with Key.
	Key    string        `json:"key"`
	Digest copier.Digest `json:"digest"`
}

// State is what a journal has durably recorded.
type State struct {
	Version int `json:"berthJournal"`
	// Standby tells the journal from any that has had its room before.
	Standby string `json:"standby"`
	// Shown is what the standby has. It is zero until the first refresh has ended.
	Shown Moment `json:"shown,omitzero"`
	// Damaged says that the standby has been found to differ from Shown.
	Damaged bool `json:"damaged,omitempty"`
	// Next is the refresh that is prepared, if there is one. Once that is Committed, the standby may have any part of it.
	Next      Moment `json:"next,omitzero"`
	Committed bool   `json:"committed,omitempty"`
	// Slots is how many chunks it has, and IndexSum the checksum of their index.
	Slots    int    `json:"slots,omitempty"`
	IndexSum uint32 `json:"indexSum,omitempty"`
}

type entry struct{ chunk, sum uint32 }

// Journal is one standby's. State may be called at any time, and WriteAt from several goroutines for different chunks. No other call overlaps any.
type Journal struct {
	room  Room
	state atomic.Pointer[State]
	chunk int64

	mu sync.Mutex
	// entries has each slot's, and slots each chunk's.
	entries []entry
	slots   map[uint32]int
}

// Open reads the journal of a standby. One that has never been written, or whose state is lost, shows no moment.
func Open(room Room, standby string) (*Journal, error) {
	j := &Journal{room: room}
	j.state.Store(&State{Version: ledger.Version, Standby: standby})
	var unread error
	for at := int64(0); at < firstSlot; at += blockBytes {
		block, state := aligned(blockBytes), State{}
		if _, err := room.ReadAt(block, at); err != nil {
			unread = err
			continue
		}
		if binary.BigEndian.Uint32(block) != checksum(block[4:]) {
			continue
		}
		if err := ledger.Decode("its journal", bytes.TrimRight(block[4:], "\x00"), &state, &state.Version, nil); err != nil {
			return nil, err
		}
		if state.Standby == standby {
			j.state.Store(&state)
			return j, nil
		}
	}
	return j, unread
}

// State returns what is durable.
func (j *Journal) State() State { return *j.state.Load() }

// save writes one copy after the other, so that a crash tears at most one, and a block that goes bad later brings back no earlier state.
// After it has failed, the journal is to be opened again.
func (j *Journal) save(state State) error {
	text, err := json.Marshal(state)
	if err != nil {
		return err
	}
	block := aligned(blockBytes)
	if copy(block[4:], text) < len(text) {
		return errors.New("the refresh's description is too long")
	}
	binary.BigEndian.PutUint32(block, checksum(block[4:]))
	for at := int64(0); at < firstSlot; at += blockBytes {
		if _, err := j.room.WriteAt(block, at); err != nil {
			return err
		}
		if err := j.room.Sync(); err != nil {
			return err
		}
	}
	j.state.Store(&state)
	return nil
}

// Reset forgets the chunks that have been written, and takes those of a source of that size from now on. No refresh may be prepared.
func (j *Journal) Reset(size int64) {
	j.chunk, j.entries, j.slots = copier.ChunkBytes(size), nil, map[uint32]int{}
}

// WriteAt stores whole chunks. One that is written again keeps its slot, so a journal never needs much more room than its source has.
func (j *Journal) WriteAt(data []byte, offset int64) (int, error) {
	count := int((int64(len(data)) + j.chunk - 1) / j.chunk)
	piece := func(from, to int) []byte { return data[int64(from)*j.chunk : min(int64(to)*j.chunk, int64(len(data)))] }
	entries := make([]entry, count)
	for i := range entries {
		entries[i] = entry{uint32(offset/j.chunk) + uint32(i), checksum(piece(i, i+1))}
	}
	slots, err := j.allot(entries)
	for from, to := 0, 1; err == nil && from < count; from, to = to, to+1 {
		for to < count && slots[to] == slots[to-1]+1 {
			to++
		}
		_, err = j.room.WriteAt(piece(from, to), firstSlot+int64(slots[from])*j.chunk)
	}
	if err != nil {
		return 0, err
	}
	return len(data), nil
}

func (j *Journal) allot(entries []entry) (slots []int, _ error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	for _, e := range entries {
		slot, known := j.slots[e.chunk]
		if !known {
			slot = len(j.entries)
			if err := j.room.Reserve(firstSlot + int64(slot+1)*j.chunk + indexBytes(slot+1)); err != nil {
				return nil, err
			}
			j.entries, j.slots[e.chunk] = append(j.entries, e), slot
		}
		j.entries[slot], slots = e, append(slots, slot)
	}
	return slots, nil
}

func indexBytes(slots int) int64 {
	return int64(slots*entryBytes+blockBytes-1) / blockBytes * blockBytes
}

// Prepare makes it durable that the standby and the chunks that have been written make up that moment.
func (j *Journal) Prepare(next Moment) error {
	index := aligned(indexBytes(len(j.entries)))
	for slot, e := range j.entries {
		binary.BigEndian.PutUint64(index[slot*entryBytes:], uint64(e.chunk)<<32|uint64(e.sum))
	}
	if _, err := j.room.WriteAt(index, firstSlot+int64(len(j.entries))*j.chunk); err != nil {
		return err
	}
	if err := j.room.Sync(); err != nil {
		return err
	}
	state := j.State()
	state.Next, state.Slots, state.IndexSum = next, len(j.entries), checksum(index)
	return j.save(state)
}

// Drop takes back a Prepare that is not committed. The chunks that have been written since Reset stay.
func (j *Journal) Drop() error {
	state := j.State()
	state.Next, state.Slots, state.IndexSum = Moment{}, 0, 0
	return j.save(state)
}

// Commit reads the prepared refresh back, and then makes it durable that it is to be applied. It fails with ErrDamaged, among other errors.
func (j *Journal) Commit(ctx context.Context) error {
	if err := j.replay(ctx, func([]byte, int64) error { return nil }); err != nil {
		return err
	}
	state := j.State()
	state.Committed = true
	return j.save(state)
}

// Apply copies a committed refresh to the standby. If part of it has gone bad since, the rest is copied, and the state says so.
func (j *Journal) Apply(ctx context.Context, to copier.Sink) error {
	err := j.replay(ctx, func(data []byte, offset int64) error {
		defer failpoint.StandbyCopying.Reach()
		_, err := to.WriteAt(data, offset)
		return err
	})
	damaged := errors.Is(err, ErrDamaged)
	if err != nil && !damaged {
		return err
	}
	if err := to.Sync(); err != nil {
		return err
	}
	failpoint.StandbyApplied.Reach()
	state := j.State()
	j.Reset(state.Next.SizeBytes)
	return j.save(State{Version: state.Version, Standby: state.Standby, Shown: state.Next, Damaged: damaged})
}

// NoteDamage records that the standby is not what was sent. The next refresh takes that back.
func (j *Journal) NoteDamage() error {
	state := j.State()
	state.Damaged = true
	return j.save(state)
}

// replay calls visit with the prepared chunks that are sound, neighbours together, from several goroutines.
func (j *Journal) replay(ctx context.Context, visit func(data []byte, offset int64) error) error {
	state := j.State()
	size, chunk := state.Next.SizeBytes, copier.ChunkBytes(state.Next.SizeBytes)
	index := aligned(indexBytes(state.Slots))
	if _, err := j.room.ReadAt(index, firstSlot+int64(state.Slots)*chunk); err != nil {
		return err
	}
	if checksum(index) != state.IndexSum {
		return ErrDamaged
	}
	perBatch := int(max(1, batchBytes/chunk))
	var next atomic.Int64
	var damaged atomic.Bool
	group, ctx := errgroup.WithContext(ctx)
	for range min(workers, (state.Slots+perBatch-1)/perBatch) {
		group.Go(func() error {
			buffer := aligned(int64(perBatch) * chunk)
			for ctx.Err() == nil {
				first := int(next.Add(1)-1) * perBatch
				count := min(perBatch, state.Slots-first)
				if count <= 0 {
					return nil
				}
				if _, err := j.room.ReadAt(buffer[:int64(count)*chunk], firstSlot+int64(first)*chunk); err != nil {
					return fmt.Errorf("read its journal: %w", err)
				}
				sound, err := visitBatch(buffer, index[first*entryBytes:][:count*entryBytes], size, visit)
				if damaged.CompareAndSwap(false, !sound); err != nil {
					return err
				}
			}
			return ctx.Err()
		})
	}
	if err := group.Wait(); err != nil || !damaged.Load() {
		return err
	}
	return ErrDamaged
}

func visitBatch(data, index []byte, size int64, visit func([]byte, int64) error) (sound bool, _ error) {
	// A run is neighbouring chunks in neighbouring slots.
	type run struct{ from, length, offset int64 }
	var runs []run
	chunk, from, sound := copier.ChunkBytes(size), int64(0), true
	for e := range slices.Chunk(index, entryBytes) {
		offset := int64(binary.BigEndian.Uint32(e)) * chunk
		length, last := min(chunk, size-offset), len(runs)-1
		switch {
		case length <= 0 || checksum(data[from:from+length]) != binary.BigEndian.Uint32(e[4:]):
			sound = false
		case last >= 0 && runs[last].offset+runs[last].length == offset && runs[last].from+runs[last].length == from:
			runs[last].length += length
		default:
			runs = append(runs, run{from, length, offset})
		}
		from += chunk
	}
	for _, r := range runs {
		if err := visit(data[r.from:r.from+r.length], r.offset); err != nil {
			return sound, err
		}
	}
	return sound, nil
}

func checksum(data []byte) uint32 { return crc32.Checksum(data, crc32.MakeTable(crc32.Castagnoli)) }

// aligned returns zeros that are fit for direct I/O.
func aligned(bytes int64) []byte {
	memory := make([]byte, bytes+blockBytes)
	skip := int64(-uintptr(unsafe.Pointer(&memory[0])) % blockBytes)
	return memory[skip : skip+bytes]
}
