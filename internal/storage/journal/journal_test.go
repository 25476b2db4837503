package journal_test

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"

	"berth.io/berth/internal/storage/copier"
	"berth.io/berth/internal/storage/journal"
	"berth.io/berth/internal/storage/transfer"
	"berth.io/berth/internal/testbed"
)

const (
	chunk  = 64 << 10
	sector = 512
	// size ends with part of a chunk.
	size = 5*chunk + 4096
)

var errPowerCut = errors.New("the power is cut")

// supply cuts the power after some writes and syncs.
type supply struct {
	sync.Mutex
	left int
}

// disk keeps what was synced, and after a power cut any sectors of what was not.
type disk struct {
	*supply
	cached, durable []byte
}

func (d *disk) step(do func()) error {
	d.Lock()
	defer d.Unlock()
	if d.left--; d.left < 0 {
		return errPowerCut
	}
	do()
	return nil
}

func (d *disk) ReadAt(data []byte, at int64) (int, error) {
	d.Lock()
	defer d.Unlock()
	return copy(data, d.cached[at:]), nil
}

func (d *disk) WriteAt(data []byte, at int64) (int, error) {
	return len(data), d.step(func() { copy(d.cached[at:], data) })
}

func (d *disk) Sync() error { return d.step(func() { copy(d.durable, d.cached) }) }

func (d *disk) Reserve(bytes int64) error {
	if bytes > int64(len(d.cached)) {
		return errors.New("no room")
	}
	return nil
}

func (d *disk) boot(random *rand.Rand) {
	for at := 0; at < len(d.cached); at += sector {
		if random.IntN(2) == 0 {
			copy(d.durable[at:at+sector], d.cached[at:])
		}
	}
	copy(d.cached, d.durable)
}

type pair struct {
	*supply
	room, standby *disk
}

func moment(at int64) journal.Moment {
	return journal.Moment{Round: transfer.Round{ID: "round", Members: 1, At: at}, SizeBytes: size}
}

// newPair has a standby of zeros, which shows moment 1.
func newPair(t *testing.T) (pair, *journal.Journal) {
	s := &supply{left: 1 << 30}
	p := pair{s, &disk{s, make([]byte, 7*chunk), make([]byte, 7*chunk)}, &disk{s, make([]byte, size), make([]byte, size)}}
	j := p.open(t)
	j.Reset(size)
	testbed.Check(t, j.Prepare(moment(1)), j.Commit(t.Context()), j.Apply(t.Context(), p.standby))
	return p, j
}

func (p pair) open(t *testing.T) *journal.Journal {
	j, err := journal.Open(p.room, "id")
	testbed.Check(t, err)
	return j
}

// change writes some chunks more often than there is room for, and returns what the standby is to be.
func change(j *journal.Journal) (want []byte, err error) {
	want = make([]byte, size)
	for i, span := range slices.Repeat([][2]int{{4 * chunk, size}, {chunk, 2 * chunk}, {0, 3 * chunk}}, 2) {
		data := bytes.Repeat([]byte{byte(i + 1)}, span[1]-span[0])
		copy(want[span[0]:], data)
		_, failure := j.WriteAt(data, int64(span[0]))
		err = errors.Join(err, failure)
	}
	return want, err
}

func TestAPowerCutAtAnyWriteLeavesOneMomentOrTheOther(t *testing.T) {
	testbed.WantEqual(t, "the chunk", copier.ChunkBytes(size), chunk)
	shown := map[int64]int{}
	for steps, finished := 0, false; !finished; steps++ {
		for seed := range uint64(4) {
			p, j := newPair(t)
			p.left = steps
			want, err := change(j)
			for _, step := range []func() error{
				func() error { return j.Prepare(moment(2)) }, func() error { return j.Commit(t.Context()) }, func() error { return j.Apply(t.Context(), p.standby) },
			} {
				if err == nil {
					err = step()
				}
			}
			random := rand.New(rand.NewPCG(seed, uint64(steps)))
			p.room.boot(random)
			p.standby.boot(random)
			finished, p.left = err == nil, 1<<30
			if j = p.open(t); j.State().Committed {
				testbed.Check(t, j.Apply(t.Context(), p.standby))
			}
			state := j.State()
			if shown[state.Shown.At]++; state.Shown.At == 1 {
				want = make([]byte, size)
			}
			if !bytes.Equal(p.standby.durable, want) || state.Damaged || state.Shown.At == 0 || finished && state.Shown.At != 2 {
				t.Fatalf("after %d steps the standby is not what %+v says", steps, state)
			}
		}
	}
	if shown[1] == 0 || shown[2] <= 4 {
		t.Errorf("the moments that were shown are %v", shown)
	}
}

func TestADamagedJournalIsNotCommittedAndIsNeverAppliedInSilence(t *testing.T) {
	p, j := newPair(t)
	_, err := change(j)
	testbed.Check(t, err, j.Prepare(moment(2)))
	p.room.cached[chunk/2]++
	testbed.WantError(t, j.Commit(t.Context()), "damaged")
	testbed.WantEqual(t, "whether it is committed", p.open(t).State().Committed, false)

	p.room.cached[chunk/2]--
	testbed.Check(t, j.Commit(t.Context()))
	p.room.cached[chunk/2]++
	testbed.Check(t, j.Apply(t.Context(), p.standby))
	testbed.WantEqual(t, "whether it is damaged", p.open(t).State().Damaged, true)
}

func TestAStateOutlastsOneBadBlockAndVouchesForNoOtherStandby(t *testing.T) {
	p, _ := newPair(t)
	other, err := journal.Open(p.room, "another")
	testbed.Check(t, err)
	testbed.WantEqual(t, "another's moment", other.State().Shown.At, 0)
	p.room.cached[20]++
	testbed.WantEqual(t, "the moment", p.open(t).State().Shown.At, 1)
	p.room.cached[4096+20]++
	testbed.WantEqual(t, "the moment of a lost state", p.open(t).State().Shown.At, 0)
}
