// Package writetrack notes which parts of a block device are written while it is in use. A BPF
// program on one of the kernel's tracepoints does that, so nothing stands between the writer and
// the device, and nothing is left when the tracker or its process ends.
//
// The kernel may skip the program. A tracker therefore counts the sectors that it has seen, and is
// to be believed only when [Tracker.Verify] finds that the kernel counted as many.
package writetrack

import (
	"errors"
	"fmt"
	"math"
	"math/bits"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"
	"unsafe"

	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/host/blockdev"
)

const sectorBytes = 512

// Tracker watches one device. It is not safe for concurrent use.
type Tracker struct {
	tree tree
	// stat is the file with the kernel's own counters.
	stat  string
	probe probe
	// fallback is nil if probe itself sees writes as they are queued.
	fallback *fallback
	// unseen is the kernel's count less the probe's. It stays the same while no write is missed.
	unseen uint64
}

// Start begins to watch the first size bytes of a block device that is not a partition. The chunk, a
// power of two of at least a sector, is the least that is reported as written.
func Start(device blockdev.Number, size, chunk int64) (_ *Tracker, err error) {
	if chunk < sectorBytes || bits.OnesCount64(uint64(chunk)) != 1 || size <= 0 {
		return nil, fmt.Errorf("cannot track %d bytes in chunks of %d", size, chunk)
	}
	sys := filepath.Join(blockdev.Machine.Sys, "dev/block", device.String())
	t := &Tracker{tree: newTree(size, chunk), stat: filepath.Join(sys, "stat")}
	if !files.Exists(filepath.Join(sys, "queue")) {
		return nil, fmt.Errorf("device %v is a partition, or is not there", device)
	}
	defer func() {
		if err != nil {
			err = errors.Join(fmt.Errorf("track the writes to device %v: %w", device, err), t.Close())
		}
	}()
	const queued, completed = "block_bio_queue", "block_rq_complete"
	if files.Text(sys, "dm/name") != "" || !files.Exists(filepath.Join(sys, "mq")) {
		// It has no requests. When device-mapper splits a write, it reports the completion of only the last part.
		err = t.probe.attach(queued, device, t.tree)
	} else {
		t.fallback = &fallback{held: make([]uint64, t.tree.cells()/8), unseen: math.MinInt64}
		err = errors.Join(t.fallback.attach(queued, device, t.tree), t.probe.attach(completed, device, t.tree))
	}
	if err != nil {
		return nil, err
	}
	_, err = t.Verify()
	return t, err
}

// Early says whether a write is marked before it lands. Marks may then be taken only while no write is under way.
func (t *Tracker) Early() bool { return t.fallback == nil }

// Take calls visit with ranges that cover all that was written since the last call. It
// clears each mark before it reports it, so a write during the caller's read is marked again.
func (t *Tracker) Take(visit func(blockdev.Span)) {
	t.probe.take(func(index int, word uint64) {
		for i, mark := range (*[8]byte)(unsafe.Pointer(&word)) {
			if mark != 0 {
				visit(t.tree.span(8*index + i))
			}
		}
	})
}

// Verify says whether the tracker has seen every sector that the kernel has counted
// as written or discarded since the last call, or since Start. It may say no wrongly if a write was under way at either time.
// It may add marks, so the copy is complete only after a later Take.
func (t *Tracker) Verify() (bool, error) {
	t.hold()
	seen := t.probe.seen()
	counted, err := t.counted()
	if err != nil {
		return false, err
	}
	return t.prove(counted, seen), nil
}

// Settle is Verify at a moment when no write is under way, if one comes soon. All
// the writes whose marks were taken before the call have landed by that moment.
func (t *Tracker) Settle() (still, proven bool, _ error) {
	// A write that one has counted and the other has not looks like a miss, but does not stay so.
	const polls, repeats = 100, 10
	var last uint64
	t.hold()
	for poll, same := 0, 0; poll < polls; poll++ {
		seen := t.probe.seen()
		counted, err := t.counted()
		if err != nil {
			return false, false, err
		}
		inFlight := strings.Fields(files.Text(filepath.Dir(t.stat), "inflight"))
		if unseen := counted - seen; len(inFlight) == 2 && inFlight[1] == "0" && seen == t.probe.seen() {
			if same++; unseen != last {
				last, same = unseen, 1
			}
			if unseen == t.unseen || same == repeats {
				return true, t.prove(counted, seen), nil
			}
		}
		time.Sleep(time.Millisecond)
	}
	return false, false, nil
}

func (t *Tracker) hold() {
	if t.fallback != nil {
		t.fallback.hold()
	}
}

func (t *Tracker) prove(counted, seen uint64) bool {
	complete := counted-seen == t.unseen
	if t.unseen = counted - seen; t.fallback == nil {
		return complete
	}
	return t.fallback.prove(counted, &t.probe, complete)
}

// counted returns the kernel's count of the sectors that were written or discarded.
func (t *Tracker) counted() (total uint64, _ error) {
	const written, discarded = 6, 13
	text, err := os.ReadFile(t.stat)
	if err != nil {
		return 0, err
	}
	fields := strings.Fields(string(text))
	if len(fields) <= discarded {
		return 0, fmt.Errorf("%s does not count discards", t.stat)
	}
	for _, field := range []int{written, discarded} {
		sectors, err := strconv.ParseUint(fields[field], 10, 64)
		if err != nil {
			return 0, fmt.Errorf("%s: %w", t.stat, err)
		}
		total += sectors
	}
	return total, nil
}

// Close removes the programs.
func (t *Tracker) Close() error {
	if t.fallback == nil {
		return t.probe.close()
	}
	return errors.Join(t.probe.close(), t.fallback.close())
}
