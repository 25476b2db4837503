package copier_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/storage/copier"
	"berth.io/berth/internal/testbed"
)

const block = 4 * units.Ki

// disk is a volume in memory, with its writer and its tracker. Each read of it takes simulated time, during which the writer writes.
type disk struct {
	random *rand.Rand
	// delay is how long a read takes, and busy how many blocks are written meanwhile.
	delay time.Duration
	busy  int
	early bool
	// restless says that a write is always under way, unless it is frozen.
	restless bool
	// hooked says that another has frozen it, and leaks how many writes get past a freeze.
	hooked bool
	leaks  int
	// drops says whether the tracker misses the nth write.
	drops func(n int) bool

	mu     sync.Mutex
	data   []byte
	marks  map[int64]bool
	queued []func()
	writes int
	missed bool
	frozen bool
	// last is the data at the end of the last freeze, and readFrozen how much was read in freezes.
	last       []byte
	readFrozen int64
}

func newDisk(seed uint64, size int64) *disk {
	d := &disk{random: rand.New(rand.NewPCG(seed, 0)), delay: time.Millisecond, busy: 1, data: make([]byte, size), marks: map[int64]bool{}}
	d.drops = func(int) bool { return false }
	for at := int64(0); at < size; at += block {
		if at/units.Mi%3 != 1 {
			d.data[at+d.random.Int64N(block)] = 1
		}
	}
	return d
}

// write changes a block, or discards a chunk. With an early tracker it lands much later than it is marked.
func (d *disk) write() {
	at, length, value := d.random.Int64N(int64(len(d.data))/block)*block, block, byte(d.random.UintN(255)+1)
	if chunk := copier.ChunkBytes(0); d.random.IntN(4) == 0 {
		at, value = at/chunk*chunk, 0
		length = min(chunk, int64(len(d.data))-at)
	}
	if d.writes++; d.drops(d.writes) {
		d.missed = true
	} else {
		d.marks[at] = true
	}
	if d.queued = append(d.queued, func() { copy(d.data[at:], bytes.Repeat([]byte{value}, int(length))) }); !d.early {
		d.land()
	}
}

func (d *disk) land() {
	for _, write := range d.queued {
		write()
	}
	d.queued = nil
}

func (d *disk) ReadAt(p []byte, at int64) (int, error) {
	time.Sleep(d.delay)
	d.mu.Lock()
	defer d.mu.Unlock()
	n := copy(p, d.data[at:])
	if d.frozen {
		if d.readFrozen += int64(n); d.leaks > 0 {
			d.leaks--
			d.write()
			d.land()
		}
		return n, nil
	}
	for range d.busy {
		d.write()
	}
	return n, nil
}

func (d *disk) Extents(visit func(blockdev.Span)) error {
	zeros := make([]byte, block)
	for at := int64(0); at < int64(len(d.data)); at += block {
		if !bytes.Equal(d.data[at:at+block], zeros) {
			visit(blockdev.Span{Offset: at, Length: block})
		}
	}
	return nil
}

func (*disk) Flush() {}

func (d *disk) Frozen(do func(already bool) error) error {
	d.land()
	d.frozen = true
	defer func() { d.frozen, d.last = false, slices.Clone(d.data) }()
	return do(d.hooked)
}

func (d *disk) Early() bool { return d.early }

func (d *disk) Take(visit func(blockdev.Span)) {
	for _, at := range slices.Sorted(maps.Keys(d.marks)) {
		visit(blockdev.Span{Offset: at, Length: block})
	}
	clear(d.marks)
}

func (d *disk) Settle() (still, proven bool, _ error) {
	if d.restless {
		return false, false, nil
	}
	d.land()
	proven, err := d.Verify()
	return true, proven, err
}

func (d *disk) Verify() (bool, error) {
	proven := !d.missed
	d.missed = false
	return proven, nil
}

// sink keeps only what was synced.
type sink struct {
	mu              sync.Mutex
	cached, durable []byte
	written         int64
	err             error
}

func (s *sink) WriteAt(p []byte, at int64) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.written += int64(len(p))
	return copy(s.cached[at:at+int64(len(p))], p), s.err
}

func (s *sink) Sync() error { s.durable = slices.Clone(s.cached); return nil }

func (d *disk) copy() (copier.Copy, *sink) {
	s := &sink{cached: make([]byte, len(d.data))}
	return copier.Copy{From: d, To: s, Size: int64(len(d.data)), Writer: d, Tracker: d, Progress: func(int64, int64) {}}, s
}

// wantCopied runs a copy, and expects the sink to be as the disk was at its last freeze.
func wantCopied(t *testing.T, d *disk, edit func(*copier.Copy)) (result copier.Result) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		c, s := d.copy()
		if edit != nil {
			edit(&c)
		}
		var err error
		result, err = c.Run(t.Context())
		if testbed.Check(t, err); !bytes.Equal(s.durable, d.last) {
			t.Errorf("the copy differs from its source, after %+v", result)
		}
	})
	return result
}

func TestTheCopyIsTheSourceAtItsLastFreezeWhateverTheTrackerMisses(t *testing.T) {
	for seed := range uint64(24) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			d := newDisk(seed, 2*units.Mi+int64(seed)*5*block)
			d.early, d.busy, d.delay = seed%2 == 0, 1+d.random.IntN(8), time.Duration(1+d.random.IntN(300))*time.Millisecond
			if every := []int{0, 1, 7}[seed%3]; every > 0 {
				d.drops = func(n int) bool { return n%every == 0 }
			}
			// These were under way when the tracker started.
			d.write()
			clear(d.marks)
			wantCopied(t, d, nil)
		})
	}
}

func TestOnlyALightWritersLastChangesAreCopiedWhileItIsHeld(t *testing.T) {
	d := newDisk(1, 12*units.Mi)
	result := wantCopied(t, d, nil)
	if result.Holds != 2 || result.Compared != 0 || d.readFrozen == 0 || d.readFrozen > units.Mi {
		t.Errorf("got %+v, with %d bytes read while frozen", result, d.readFrozen)
	}
}

func TestADroppedWriteIsFoundWithoutHoldingTheWriterForTheComparison(t *testing.T) {
	d := newDisk(1, 12*units.Mi)
	d.delay, d.drops = 200*time.Millisecond, func(n int) bool { return n == 3 }
	if result := wantCopied(t, d, nil); result.Compared != 1 || result.Untracked || result.Held > copier.Patience+2*d.delay {
		t.Errorf("got %+v", result)
	}
}

func TestWithNoTrackerTheLastPassComparesEverything(t *testing.T) {
	d := newDisk(1, 6*units.Mi)
	if result := wantCopied(t, d, func(c *copier.Copy) { c.Tracker = nil }); result.Holds != 2 || !result.Untracked {
		t.Errorf("got %+v", result)
	}
}

func TestAWriterThatOutrunsTheCopyIsHeldInTheEnd(t *testing.T) {
	d := newDisk(1, 2*units.Mi)
	d.delay, d.busy = time.Second, 100
	if result := wantCopied(t, d, nil); result.Held <= copier.Patience || result.Holds != 6 {
		t.Errorf("got %+v", result)
	}
}

func TestATrackerThatKeepsFailingIsGivenUp(t *testing.T) {
	d := newDisk(1, 6*units.Mi)
	d.delay, d.drops = time.Second, func(int) bool { return true }
	if result := wantCopied(t, d, nil); !result.Untracked || result.Compared != 3 {
		t.Errorf("got %+v", result)
	}
}

func TestWhatAnotherHasFrozenIsCopiedWithinThatFreeze(t *testing.T) {
	for _, edit := range []func(*copier.Copy){nil, func(c *copier.Copy) { c.Tracker = nil }} {
		d := newDisk(1, 6*units.Mi)
		d.hooked, d.delay = true, time.Second
		if result := wantCopied(t, d, edit); result.Holds != 1 || d.writes != 0 {
			t.Errorf("got %+v, after %d writes", result, d.writes)
		}
	}
}

func TestWritesThatGetPastAFreezeAreCopiedOrFailTheCopy(t *testing.T) {
	d := newDisk(1, 6*units.Mi)
	d.leaks = 3
	wantCopied(t, d, nil)

	d = newDisk(1, 2*units.Mi)
	d.hooked, d.leaks = true, 1000
	c, _ := d.copy()
	_, err := c.Run(t.Context())
	testbed.WantError(t, err, "keeps changing")
}

func TestASourceAtRestIsReadOnceAndItsZerosAreNotWritten(t *testing.T) {
	d := newDisk(1, 6*units.Mi)
	d.busy, d.delay = 0, 0
	c, s := d.copy()
	var done, total int64
	c.Writer, c.Tracker, c.Progress = nil, nil, func(d, t int64) { done, total = d, t }
	result, err := c.Run(t.Context())
	testbed.Check(t, err)
	if !bytes.Equal(s.durable, d.data) || s.written != 4*units.Mi || done != s.written || total != done || result != (copier.Result{Digest: result.Digest}) {
		t.Errorf("got %+v, with %d bytes written, and %d of %d done", result, s.written, done, total)
	}
}

func TestACopyFailsIfItIsCancelledOrItsSinkFails(t *testing.T) {
	c, s := newDisk(1, 2*units.Mi).copy()
	s.err = errors.New("the disk is full")
	_, err := c.Run(t.Context())
	testbed.WantError(t, err, "the disk is full")

	ctx, cancel := context.WithCancel(t.Context())
	c, _ = newDisk(1, 2*units.Mi).copy()
	c.Progress = func(int64, int64) { cancel() }
	_, err = c.Run(ctx)
	testbed.WantError(t, err, "canceled")
}

func TestAVolumeHasAtMostAMillionChunks(t *testing.T) {
	for size, want := range map[int64]int64{units.Mi: 64 * units.Ki, 64 * units.Gi: 64 * units.Ki, 64*units.Gi + 1: 128 * units.Ki, units.Ti: units.Mi} {
		testbed.WantEqual(t, fmt.Sprint("the chunk of ", size), copier.ChunkBytes(size), want)
	}
}
