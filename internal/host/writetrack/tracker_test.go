//go:build root

package writetrack_test

import (
	"math/rand/v2"
	"os"
	"slices"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/host/writetrack"
	"berth.io/berth/internal/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m) }

const chunk = 4 * units.Ki

// watched is a loop device of the test's own, with a tracker.
type watched struct {
	*writetrack.Tracker
	t      *testing.T
	device *os.File
	buffer []byte
}

func watch(t *testing.T, size, tracked int64) watched {
	disk := testbed.NewDisk(t, size)
	device, err := os.OpenFile(disk.Path, os.O_RDWR|unix.O_DIRECT, 0)
	testbed.Check(t, err)
	buffer, err := unix.Mmap(-1, 0, int(size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE)
	testbed.Check(t, err)
	number, _ := blockdev.NumberAt(disk.Path)
	tracker, err := writetrack.Start(number, tracked, chunk)
	testbed.Check(t, err)
	t.Cleanup(func() { testbed.Check(t, tracker.Close(), device.Close(), unix.Munmap(buffer)) })
	return watched{tracker, t, device, buffer}
}

func (w watched) write(offset, length int64) {
	if _, err := w.device.WriteAt(w.buffer[:length], offset); err != nil {
		w.t.Error(err)
	}
}

// take returns the marked chunks, in order.
func (w watched) take() (chunks []int64) {
	w.Take(func(span blockdev.Span) {
		for at := span.Offset; at < span.Offset+span.Length; at += chunk {
			chunks = append(chunks, at/chunk)
		}
	})
	slices.Sort(chunks)
	return slices.Compact(chunks)
}

// marksOf returns the chunks that an action marks. It repeats one during which the kernel has skipped the program.
func (w watched) marksOf(action func()) []int64 {
	w.t.Helper()
	for range 10 {
		action()
		proven, err := w.Verify()
		testbed.Check(w.t, err)
		if marked := w.take(); proven {
			return marked
		}
	}
	w.t.Fatal("the tracker's count never agrees with the kernel's")
	return nil
}

func TestEveryRangeIsMarkedWithLittleElse(t *testing.T) {
	const chunks = 21
	w := watch(t, units.Mi, chunks*chunk)
	for first := range int64(chunks) {
		for last := first; last < chunks; last++ {
			marked := w.marksOf(func() { w.write(first*chunk, (last-first+1)*chunk) })
			if len(marked) == 0 || marked[0] > first || marked[len(marked)-1] < last || marked[len(marked)-1] >= chunks ||
				marked[len(marked)-1]-marked[0] != int64(len(marked)-1) || int64(len(marked)) > 4*(last-first)+1 {
				t.Fatalf("writing chunks %d to %d marked %v", first, last, marked)
			}
		}
	}
}

func TestDiscardsAndZeroingAreMarkedAndReadsAndOtherDevicesAreNot(t *testing.T) {
	w, other := watch(t, 16*units.Mi, 16*units.Mi), watch(t, units.Mi, units.Mi)
	testbed.WantEqual(t, "the marks", w.marksOf(func() {
		other.write(0, chunk)
		_, err := w.device.ReadAt(w.buffer, 0)
		testbed.Check(t, err, w.device.Sync())
	}), nil)
	testbed.WantEqual(t, "the marks", w.marksOf(func() {
		testbed.Command(t, "blkdiscard", "--offset=8K", "--length=4K", w.device.Name())
		testbed.Command(t, "blkdiscard", "--zeroout", "--offset=40K", "--length=8K", w.device.Name())
	}), []int64{2, 10, 11})
	all := w.marksOf(func() { testbed.Command(t, "blkdiscard", w.device.Name()) })
	testbed.WantEqual(t, "the marked bytes", int64(len(all))*chunk, 16*units.Mi)
}

func TestAWriteThatWasNotMarkedFailsTheVerification(t *testing.T) {
	w := watch(t, units.Mi, units.Mi/2)
	w.write(units.Mi/2, chunk)
	if proven, err := w.Verify(); proven || err != nil {
		t.Errorf("got %v, %v", proven, err)
	}
	testbed.WantEqual(t, "the next marks", w.marksOf(func() { w.write(0, chunk) }), []int64{0})
}

func TestNoWriteIsLostWhileMarksAreTaken(t *testing.T) {
	const chunks, writers = 4096, 8
	w, order := watch(t, chunks*chunk, chunks*chunk), rand.New(rand.NewPCG(1, 0)).Perm(chunks)
	var writing sync.WaitGroup
	for share := range slices.Chunk(order, chunks/writers) {
		writing.Go(func() {
			for _, i := range share {
				w.write(int64(i)*chunk, chunk)
			}
		})
	}
	done := make(chan struct{})
	go func() { writing.Wait(); close(done) }()
	var marked []int64
	for ended := false; !ended; marked = append(marked, w.take()...) {
		select {
		case <-done:
			ended = true
		default:
		}
	}
	slices.Sort(marked)
	marked = slices.Compact(marked)
	// The kernel may skip the program, and then the counts must say so.
	proven, err := w.Verify()
	if testbed.Check(t, err); proven != (len(marked) == chunks) {
		t.Errorf("%d of %d writes were marked, and the counts agree: %v", len(marked), chunks, proven)
	}
}

// settle waits for a still moment.
func (w watched) settle() (proven bool) {
	for still := false; !still; {
		var err error
		still, proven, err = w.Settle()
		testbed.Check(w.t, err)
	}
	return proven
}

func TestSettlingFindsAMissedWriteOnce(t *testing.T) {
	w := watch(t, units.Mi, units.Mi/2)
	w.write(units.Mi/2, chunk)
	testbed.WantEqual(t, "the proofs", []bool{w.settle(), w.settle()}, []bool{false, true})
}

func TestAMissedWriteFailsAProofAmidOtherWrites(t *testing.T) {
	w := watch(t, units.Mi, units.Mi/2)
	for range 20 {
		var writing sync.WaitGroup
		for writer := range int64(4) {
			writing.Go(func() {
				for range 8 {
					w.write(writer*chunk, chunk)
				}
			})
		}
		w.write(units.Mi/2, chunk)
		amid := w.settle()
		// A write that only the tracker has counted so far may hide it, but only until that has landed.
		if writing.Wait(); w.settle() && amid {
			t.Fatal("a missed write has passed both proofs")
		}
	}
}

func TestAMissingDeviceIsRefused(t *testing.T) {
	_, err := writetrack.Start(blockdev.Number{Major: 4095, Minor: 1}, units.Mi, chunk)
	testbed.WantError(t, err, "is not there")
}

func TestAMissedCompletionIsMadeUpForWithoutOlderWrites(t *testing.T) {
	w := watch(t, units.Mi, units.Mi)
	for _, prove := range []func() bool{w.settle, func() bool { proven, err := w.Verify(); return proven && err == nil }} {
		w.marksOf(func() { w.write(0, chunk) })
		for proven, attempt := false, 0; !proven; attempt++ {
			if w.write(7*chunk, chunk); attempt == 10 {
				t.Fatal("the miss is never made up for")
			}
			w.Overlook(chunk)
			proven = prove()
		}
		testbed.WantEqual(t, "the marks", w.take(), []int64{7})
	}
}

func TestAWriteThatBothProgramsMissFailsTheProof(t *testing.T) {
	w := watch(t, units.Mi, units.Mi)
	w.write(0, chunk)
	w.Overlook(chunk)
	w.OverlookQueued(chunk)
	testbed.WantEqual(t, "the proofs", []bool{w.settle(), w.settle()}, []bool{false, true})
}

func TestAProofIsTakenBackOnceTheQueuedCountTurnsOutWrong(t *testing.T) {
	w := watch(t, units.Mi, units.Mi)
	w.write(0, chunk)
	w.Overlook(chunk)
	w.settle()
	w.write(chunk, chunk)
	w.OverlookQueued(chunk)
	testbed.WantEqual(t, "the proofs", []bool{w.settle(), w.settle()}, []bool{false, true})
}
