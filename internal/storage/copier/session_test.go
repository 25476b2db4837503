package copier_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/storage/copier"
	"berth.io/berth/internal/testbed"
)

const key = "key"

var errCut = errors.New("the link is cut")

// store is a sink that can be read.
type store struct{ sink }

func (s *store) ReadAt(p []byte, at int64) (int, error) { return copy(p, s.cached[at:]), nil }
func (s *store) Extents(visit func(blockdev.Span)) error {
	visit(blockdev.Span{Length: int64(len(s.cached))})
	return nil
}

// remote is a Replica behind a link, as a Sink. It fails the test if it is used in a freeze, or is sent a chunk that it has.
type remote struct {
	*copier.Replica
	t      *testing.T
	source *disk
	store  *store

	mu sync.Mutex
	// left is how many writes pass before the link is cut, unless it is negative. With lands, the next one arrives unanswered.
	left  int
	lands bool
}

func newRemote(t *testing.T, d *disk) *remote {
	r := &remote{t: t, source: d, left: -1, store: &store{sink{cached: make([]byte, len(d.data)), durable: make([]byte, len(d.data))}}}
	r.open(true)
	t.Cleanup(func() { r.Close() })
	return r
}

func (r *remote) open(blank bool) {
	var err error
	r.Replica, err = copier.NewReplica(r.t.Context(), r.store, int64(len(r.store.cached)), key, blank)
	testbed.Check(r.t, err)
}

// restart loses what was not synced.
func (r *remote) restart() {
	r.Close()
	r.store.cached = slices.Clone(r.store.durable)
	r.open(false)
}

func (r *remote) WriteAt(p []byte, at int64) (_ int, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.source.frozen {
		r.t.Error("a freeze waits for a write to the remote sink")
	}
	if r.left != 0 {
		r.left--
	} else if err = errCut; !r.lands {
		return 0, err
	}
	chunk := int(copier.ChunkBytes(0))
	for i := 0; i < len(p); i += chunk {
		if sent := p[i:min(i+chunk, len(p))]; bytes.HasPrefix(r.store.cached[int(at)+i:], sent) && r.source.writes == 0 {
			r.t.Errorf("the chunk at %d is sent again", int(at)+i)
		}
	}
	return len(p), errors.Join(err, r.Receive(bytes.NewReader(p), at, int64(len(p))))
}

func (r *remote) Sync() error {
	if r.source.frozen {
		r.t.Error("a freeze waits for the remote sink to sync")
	}
	return r.store.Sync()
}

func (r *remote) session(edit func(*copier.Copy)) *copier.Session {
	c, _ := r.source.copy()
	if c.To, c.Key = r, key; edit != nil {
		edit(&c)
	}
	s, err := c.Open()
	testbed.Check(r.t, err)
	r.t.Cleanup(s.Close)
	return s
}

// finish lets the writer make its last writes and go, and expects the copy to have them.
func (r *remote) finish(s *copier.Session, writes int) copier.Result {
	r.t.Helper()
	d := r.source
	for range writes {
		d.write()
	}
	d.land()
	d.busy, d.restless = 0, false
	result, err := s.Finish(r.t.Context())
	if errors.Is(err, errCut) {
		r.left = -1
		testbed.Check(r.t, s.Resume(r, r.Sums()))
		result, err = s.Finish(r.t.Context())
	}
	if testbed.Check(r.t, err); !bytes.Equal(r.store.durable, d.data) || result.Digest != r.Digest() {
		r.t.Errorf("the copy differs from its source, after %+v", result)
	}
	return result
}

func follow(t *testing.T, s *copier.Session) (small bool) {
	t.Helper()
	small, err := s.Follow(t.Context())
	testbed.Check(t, err)
	return small
}

func TestASessionEndsWithEveryWriteWhateverFails(t *testing.T) {
	for seed := range uint64(96) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				d, random := newDisk(seed, units.Mi+int64(seed)*3*block), rand.New(rand.NewPCG(seed, 1))
				d.early, d.busy, d.delay = seed%2 == 0, random.IntN(4), time.Duration(1+random.IntN(200))*time.Millisecond
				if every := []int{0, 1, 7}[seed%3]; every > 0 {
					d.drops = func(n int) bool { return n%every == 0 }
				}
				raw := func(c *copier.Copy) {
					if seed/6%2 == 0 {
						c.Writer = nil
					}
				}
				r := newRemote(t, d)
				s := r.session(raw)
				for range 1 + random.IntN(6) {
					d.write()
					d.restless, r.left, r.lands = random.IntN(2) == 0, random.IntN(8)-4, random.IntN(2) == 0
					if _, err := s.Follow(t.Context()); !errors.Is(err, errCut) {
						testbed.Check(t, err)
					}
					switch random.IntN(8) {
					case 0:
						r.restart()
					case 1: // A new tracker knows nothing of earlier writes.
						d.write()
						clear(d.marks)
						s = r.session(raw)
					case 2:
						d.write()
						clear(d.marks)
						s.Track(d)
					case 3:
						s.Track(nil)
					}
					testbed.Check(t, s.Resume(r, r.Sums()))
				}
				r.finish(s, random.IntN(3))
			})
		})
	}
}

func TestATrackedSessionEndsByReadingOnlyTheLastChanges(t *testing.T) {
	for _, early := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			d := newDisk(1, 6*units.Mi)
			d.early, d.restless = early, true
			var done int64
			r := newRemote(t, d)
			s := r.session(func(c *copier.Copy) { c.Progress = func(now, _ int64) { done = now } })
			follow(t, s)
			small := follow(t, s)
			before := done
			if result := r.finish(s, 2); !small || result.Untracked || result.Compared != 0 || done-before > units.Mi {
				t.Errorf("got %+v, after reading %d bytes at the end", result, done-before)
			}
		})
	}
}

func TestASessionSaysWhenItsLastPassIsOfEverything(t *testing.T) {
	for name, edit := range map[string]func(*disk, *copier.Copy){
		"no tracker":             func(_ *disk, c *copier.Copy) { c.Tracker = nil },
		"a raw, restless writer": func(d *disk, c *copier.Copy) { d.restless, c.Writer = true, nil },
	} {
		synctest.Test(t, func(t *testing.T) {
			d := newDisk(1, 2*units.Mi)
			r := newRemote(t, d)
			s := r.session(func(c *copier.Copy) { edit(d, c) })
			if small := follow(t, s); !r.finish(s, 2).Untracked || small {
				t.Errorf("with %s, it says that it was tracked", name)
			}
		})
	}
}

func TestNothingThatHasArrivedIsSentAgain(t *testing.T) {
	for seed := range uint64(8) {
		d := newDisk(seed, 6*units.Mi)
		d.busy, d.delay = 0, 0
		r := newRemote(t, d)
		s := r.session(nil)
		r.left, r.lands = int(seed/4), seed%2 == 0
		if _, err := s.Follow(t.Context()); !errors.Is(err, errCut) {
			t.Fatalf("got %v", err)
		}
		if r.left = -1; seed/2%2 == 0 {
			testbed.Check(t, r.Sync())
			r.restart()
			s = r.session(nil)
		}
		if err := s.Resume(r, io.LimitReader(r.Sums(), 100)); err == nil {
			t.Error("some of the sums pass for all")
		}
		testbed.Check(t, s.Resume(r, r.Sums()))
		r.finish(s, 0)
		testbed.WantEqual(t, "the bytes that were stored", r.store.written, 4*units.Mi)
	}
}

func TestAFreezeNeverWaitsForARemoteSink(t *testing.T) {
	for seed := range uint64(12) {
		synctest.Test(t, func(t *testing.T) {
			d := newDisk(seed, 2*units.Mi)
			d.early, d.busy = seed%2 == 0, 4
			r := newRemote(t, d)
			// An earlier attempt has left what the source no longer has.
			testbed.Check(t, r.Receive(bytes.NewReader(bytes.Repeat([]byte{1}, int(units.Mi))), units.Mi, units.Mi))
			c, _ := d.copy()
			if c.To, c.Key, c.Has = r, key, r.Sums(); seed%3 == 1 {
				c.Tracker = nil
			} else if seed%3 == 2 {
				d.drops = func(n int) bool { return n%5 == 0 }
			}
			result, err := c.Run(t.Context())
			if testbed.Check(t, err); !bytes.Equal(r.store.durable, d.last) || result.Digest != r.Digest() {
				t.Errorf("with seed %d the copy differs from its source, after %+v", seed, result)
			}
		})
	}
}

// churn is a source all of which changes just before each of its first freezes.
type churn struct {
	size       int64
	value, end byte
}

func (c *churn) ReadAt(p []byte, _ int64) (int, error) {
	for at := 0; at < len(p); at += int(block) {
		p[at] = c.value
	}
	return len(p), nil
}

func (c *churn) Extents(visit func(blockdev.Span)) error {
	visit(blockdev.Span{Length: c.size})
	return nil
}

func (*churn) Flush() {}

func (c *churn) Frozen(do func(bool) error) error {
	c.value = min(c.value+1, c.end)
	return do(false)
}

// heads is a sink that keeps the first byte of each chunk.
type heads []byte

func (heads) Sync() error { return nil }
func (h heads) WriteAt(p []byte, at int64) (int, error) {
	for i, chunk := int64(0), copier.ChunkBytes(0); i < int64(len(p)); i += chunk {
		h[(at+i)/chunk] = p[i]
	}
	return len(p), nil
}

func TestMoreThanFitsInMemoryIsCopiedBetweenFreezesOrFailsTheCopy(t *testing.T) {
	for end, want := range map[byte]error{3: nil, 100: copier.ErrRestless} {
		source := &churn{size: 40 * units.Mi, end: end}
		to := make(heads, source.size/copier.ChunkBytes(0))
		_, err := copier.Copy{From: source, To: to, Size: source.size, Writer: source, Has: bytes.NewReader(make([]byte, 16*len(to))), Progress: func(int64, int64) {}}.Run(t.Context())
		if !errors.Is(err, want) || err == nil && bytes.Count(to, []byte{end}) != len(to) {
			t.Errorf("got %v, want %v, with the chunks %v", err, want, to)
		}
	}
}

func TestAReplicaStoresOnlyWholeChunksOfItsVolume(t *testing.T) {
	chunk, size := copier.ChunkBytes(0), 2*units.Mi+block
	r := newRemote(t, newDisk(1, size))
	blank, data := r.Digest(), bytes.Repeat([]byte{1}, int(size))
	for _, bad := range []blockdev.Span{
		{Offset: -chunk, Length: chunk}, {Offset: block, Length: chunk}, {Length: -1}, {}, {Length: block}, {Length: units.Mi + chunk},
		{Offset: 2 * units.Mi, Length: chunk}, {Offset: 2 * units.Mi, Length: block - 1}, {Offset: 4 * units.Mi, Length: chunk}, {Offset: math.MaxInt64 - chunk + 1, Length: chunk},
	} {
		testbed.WantError(t, r.Receive(bytes.NewReader(data), bad.Offset, bad.Length), "not whole chunks")
	}
	testbed.WantError(t, r.Receive(io.MultiReader(bytes.NewReader(data[:chunk]), iotest.ErrReader(errCut)), 0, 2*chunk), "cut")
	if r.store.written != 0 || r.Digest() != blank {
		t.Errorf("%d bytes were stored", r.store.written)
	}
	testbed.Check(t, r.Receive(bytes.NewReader(data), 2*units.Mi, block))
}

func TestAChunkThatAReplicaFailedToStoreIsSentAgain(t *testing.T) {
	d := newDisk(1, 2*units.Mi)
	d.busy, d.delay, d.writes = 0, 0, 1
	r := newRemote(t, d)
	r.store.err = errors.New("the disk is full")
	testbed.WantError(t, r.Receive(bytes.NewReader(d.data), 0, units.Mi), "full")
	clear(r.store.cached)
	r.store.err = nil
	s := r.session(nil)
	testbed.Check(t, s.Resume(r, r.Sums()))
	r.finish(s, 0)
}
