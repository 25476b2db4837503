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
	"math/bits"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/host/blockdev"
)

const sectorBytes = 512

// Tracker watches one device. It is not safe for concurrent use.
type Tracker struct {
	tree tree
	// stat is the file with the kernel's own counters.
	stat  string
	early bool
	// memory is shared with the program: its count of sectors, and then the tree's cells.
	memory []byte
	event  *os.File
	// unseen is the kernel's count less the program's. It stays the same while no write is missed.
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
	name := "block_rq_complete"
	switch {
	case !files.Exists(filepath.Join(sys, "queue")):
		return nil, fmt.Errorf("device %v is a partition, or is not there", device)
	case files.Text(sys, "dm/name") != "" || !files.Exists(filepath.Join(sys, "mq")):
		// It has no requests. When device-mapper splits a write, it reports the completion of only the last part.
		name, t.early = "block_bio_queue", true
	}
	defer func() {
		if err != nil {
			err = errors.Join(fmt.Errorf("track the writes to device %v: %w", device, err), t.Close())
		}
	}()
	point, err := findTracepoint(name)
	if err != nil {
		return nil, err
	}
	if err := t.attach(point, device); err != nil {
		return nil, err
	}
	_, err = t.Verify()
	return t, err
}

func (t *Tracker) attach(point tracepoint, device blockdev.Number) error {
	length := countBytes + t.tree.cells()
	shared, err := ebpf.NewMap(&ebpf.MapSpec{Name: programName, Type: ebpf.Array, KeySize: 4, ValueSize: uint32(length), MaxEntries: 1, Flags: unix.BPF_F_MMAPABLE})
	if err != nil {
		return err
	}
	defer shared.Close()
	if t.memory, err = unix.Mmap(shared.FD(), 0, length, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED); err != nil {
		return os.NewSyscallError("mmap", err)
	}
	program, err := ebpf.NewProgram(&ebpf.ProgramSpec{Name: programName, Type: ebpf.TracePoint, License: "Apache-2.0", Instructions: assemble(point, device, t.tree, shared.FD())})
	if err != nil {
		return err
	}
	defer program.Close()
	t.event, err = point.attach(program.FD())
	return err
}

// Early says whether a write is marked before it lands. Marks may then be taken only while no write is under way.
func (t *Tracker) Early() bool { return t.early }

// Take calls visit with ranges that cover all that was written since the last call. It
// clears each mark before it reports it, so a write during the caller's read is marked again.
func (t *Tracker) Take(visit func(blockdev.Span)) {
	for cell := 0; cell < t.tree.cells(); cell += 8 {
		word := t.word(countBytes + cell)
		if word.Load() == 0 {
			continue
		}
		marks := word.Swap(0)
		for i, mark := range (*[8]byte)(unsafe.Pointer(&marks)) {
			if mark != 0 {
				visit(t.tree.span(cell + i))
			}
		}
	}
}

// Verify says whether the tracker has seen every sector that the kernel has counted
// as written or discarded since the last call, or since Start. It may say no wrongly if a write was under way at either time.
func (t *Tracker) Verify() (bool, error) {
	seen := t.word(0).Load()
	counted, err := t.counted()
	if err != nil {
		return false, err
	}
	return t.rebase(counted - seen), nil
}

// Settle is Verify at a moment when no write is under way, if one comes soon. All
// the writes whose marks were taken before the call have landed by that moment.
func (t *Tracker) Settle() (still, proven bool, _ error) {
	// A write that one has counted and the other has not looks like a miss, but does not stay so.
	const polls, repeats = 100, 10
	var last uint64
	for poll, same := 0, 0; poll < polls; poll++ {
		seen := t.word(0).Load()
		counted, err := t.counted()
		if err != nil {
			return false, false, err
		}
		inFlight := strings.Fields(files.Text(filepath.Dir(t.stat), "inflight"))
		if unseen := counted - seen; len(inFlight) == 2 && inFlight[1] == "0" && seen == t.word(0).Load() {
			if same++; unseen != last {
				last, same = unseen, 1
			}
			if unseen == t.unseen || same == repeats {
				return true, t.rebase(unseen), nil
			}
		}
		time.Sleep(time.Millisecond)
	}
	return false, false, nil
}

func (t *Tracker) rebase(unseen uint64) (same bool) {
	same, t.unseen = unseen == t.unseen, unseen
	return same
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

func (t *Tracker) word(offset int) *atomic.Uint64 {
	return (*atomic.Uint64)(unsafe.Pointer(&t.memory[offset]))
}

// Close removes the program.
func (t *Tracker) Close() (err error) {
	if t.event != nil {
		err = t.event.Close()
	}
	if t.memory != nil {
		err = errors.Join(err, unix.Munmap(t.memory))
	}
	t.event, t.memory = nil, nil
	return err
}
