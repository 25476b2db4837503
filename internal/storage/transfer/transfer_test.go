package transfer_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"math/rand/v2"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/copier"
	"berth.io/berth/internal/storage/transfer"
	"berth.io/berth/internal/testbed"
)

const size = 8 * units.Mi

// memory is a copier.Store.
type memory []byte

func (m memory) ReadAt(p []byte, at int64) (int, error)  { return copy(p, m[at:]), nil }
func (m memory) WriteAt(p []byte, at int64) (int, error) { return copy(m[at:], p), nil }
func (memory) Sync() error                               { return nil }
func (m memory) Extents(visit func(blockdev.Span)) error {
	visit(blockdev.Span{Length: int64(len(m))})
	return nil
}

// target is a transfer.Target that counts the calls which reach it.
type target struct {
	data          memory
	calls, stored atomic.Int64
	refusal       error

	mu       sync.RWMutex
	replica  *copier.Replica
	session  transfer.Session
	finished transfer.Summary
}

func (g *target) Begin(_ context.Context, session transfer.Session, _ transfer.Offer, read func(io.Reader) error) error {
	g.calls.Add(1)
	g.mu.Lock()
	defer g.mu.Unlock()
	g.session = session
	return read(g.replica.Sums())
}

func (g *target) in(session transfer.Session, do func() error) error {
	g.mu.RLock()
	defer g.mu.RUnlock()
	if g.calls.Add(1); session != g.session {
		return errors.New("it is superseded")
	} else if g.refusal != nil {
		return g.refusal
	}
	return do()
}

func (g *target) Write(_ context.Context, session transfer.Session, offset, length int64, data io.Reader) error {
	return g.in(session, func() (err error) {
		if err = g.replica.Receive(data, offset, length); err == nil {
			g.stored.Add(length)
		}
		return err
	})
}

func (g *target) Sync(_ context.Context, session transfer.Session) error {
	return g.in(session, func() error { return nil })
}

func (g *target) Finish(_ context.Context, session transfer.Session, summary transfer.Summary) error {
	return g.in(session, func() error { g.finished = summary; return nil })
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// link is one transfer at a server.
type link struct {
	*target
	t           *testing.T
	id, address string
	near, far   transfer.Key
}

func newServer() *transfer.Server { return &transfer.Server{Log: slog.New(slog.DiscardHandler)} }

func newLink(t *testing.T, server *transfer.Server, id string) *link {
	l := &link{target: &target{data: make(memory, size)}, t: t, id: id, near: must(transfer.NewKey()), far: must(transfer.NewKey())}
	l.replica = must(copier.NewReplica(t.Context(), l.data, size, id, true))
	l.address = must(server.Open(t.Context(), "127.0.0.1:0", id, transfer.Inlet{Own: l.far, Peer: l.near.Public, Target: l.target}))
	t.Cleanup(func() { server.Close(id); l.mu.Lock(); l.replica.Close() })
	return l
}

func (l *link) dial(own transfer.Key, peer transfer.PublicKey) *transfer.Client {
	c := transfer.NewClient(l.id, l.address, own, peer)
	l.t.Cleanup(c.Close)
	return c
}

func (l *link) client() *transfer.Client { return l.dial(l.near, l.far.Public) }

func begin(ctx context.Context, c *transfer.Client, session transfer.Session) error {
	return c.Begin(ctx, session, transfer.Offer{}, func(sums io.Reader) error { _, err := io.ReadAll(sums); return err })
}

func write(ctx context.Context, c *transfer.Client, session transfer.Session) error {
	return c.Write(ctx, session, 0, 64*units.Ki, bytes.NewReader(bytes.Repeat([]byte{1}, int(64*units.Ki))))
}

// wantNothing expects none of a client's calls to reach the target.
func (l *link) wantNothing(c *transfer.Client) {
	l.t.Helper()
	ctx, before := l.t.Context(), l.calls.Load()
	for i, err := range []error{begin(ctx, c, "s"), write(ctx, c, "s"), c.Sync(ctx, "s"), c.Finish(ctx, "s", transfer.Summary{})} {
		if err == nil || errors.Is(err, model.ErrInvalid) {
			l.t.Errorf("call %d ended with %v", i, err)
		}
	}
	testbed.WantEqual(l.t, "the calls that reached the target", l.calls.Load(), before)
}

func TestOnlyThePinnedPeersTalk(t *testing.T) {
	server := newServer()
	l, other, stranger := newLink(t, server, "one"), newLink(t, server, "other"), must(transfer.NewKey())
	l.wantNothing(l.dial(stranger, l.far.Public))
	l.wantNothing(l.dial(l.near, stranger.Public))
	l.wantNothing(l.dial(l.near, ""))
	l.wantNothing(l.dial(other.near, l.far.Public))
	l.wantNothing(l.dial(other.near, other.far.Public))
	l.wantNothing(transfer.NewClient("unknown", l.address, l.near, l.far.Public))
	testbed.Check(t, begin(t.Context(), l.client(), "s"), write(t.Context(), l.client(), "s"))
	testbed.WantEqual(t, "the calls to the other transfer", other.calls.Load(), 0)
}

func TestAConnectionDoesNotOutlastItsPin(t *testing.T) {
	server := newServer()
	l, other, next := newLink(t, server, "one"), newLink(t, server, "other"), must(transfer.NewKey())
	old := l.client()
	testbed.Check(t, begin(t.Context(), old, "s"))
	must(server.Open(t.Context(), "", l.id, transfer.Inlet{Own: l.far, Peer: next.Public, Target: l.target}))
	l.wantNothing(old)

	replacement := l.dial(next, l.far.Public)
	testbed.Check(t, begin(t.Context(), replacement, "s"))
	server.Close(l.id)
	l.wantNothing(replacement)
	testbed.Check(t, begin(t.Context(), other.client(), "s"))
}

func TestPlainHTTPGetsNothing(t *testing.T) {
	l := newLink(t, newServer(), "one")
	request := must(http.NewRequestWithContext(t.Context(), http.MethodPost, "http://"+l.address+"/v1/s/begin", strings.NewReader("{}")))
	if response, err := new(http.Transport).RoundTrip(request); err == nil {
		testbed.Check(t, response.Body.Close())
		testbed.WantEqual(t, "the status", response.StatusCode, http.StatusBadRequest)
	}
	testbed.WantEqual(t, "the calls", l.calls.Load(), 0)
}

func TestATargetsRefusalsReachTheSender(t *testing.T) {
	l := newLink(t, newServer(), "one")
	c := l.client()
	testbed.Check(t, begin(t.Context(), c, "first"), begin(t.Context(), c, "second"))
	err := write(t.Context(), c, "first")
	if testbed.WantError(t, err, "superseded"); errors.Is(err, model.ErrInvalid) || l.stored.Load() != 0 {
		t.Errorf("a late write ended with %v, and stored %d bytes", err, l.stored.Load())
	}
	l.mu.Lock()
	l.refusal = fmt.Errorf("%w copy", model.ErrInvalid)
	l.mu.Unlock()
	if err := write(t.Context(), c, "second"); !errors.Is(err, model.ErrInvalid) {
		t.Errorf("a final refusal arrived as %v", err)
	}
}

func TestAPeerThatStallsIsGivenUp(t *testing.T) {
	server := newServer()
	server.Silence = 50 * time.Millisecond
	l := newLink(t, server, "one")
	l.session = "first"
	c, stalled := l.client(), make(chan error)
	body, feed := io.Pipe()
	go func() { stalled <- c.Write(t.Context(), "first", 0, units.Mi, body) }()
	must(feed.Write(make([]byte, units.Mi/2)))
	testbed.Eventually(t, func() error {
		if l.calls.Load() == 0 {
			return errors.New("the write has not arrived")
		}
		return begin(t.Context(), c, "second")
	})
	if testbed.Check(t, feed.Close()); <-stalled == nil || l.stored.Load() != 0 {
		t.Error("half a write has succeeded")
	}
}

// relay stands between a link's ends. It keeps what crosses it, and cuts every connection while its budget is spent.
type relay struct {
	budget atomic.Int64
	mu     sync.Mutex
	seen   []byte
}

func (r *relay) Write(p []byte) (int, error) {
	if r.budget.Add(-int64(len(p))) < 0 {
		return 0, errors.New("the link is cut")
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.seen = append(r.seen, p...)
	return len(p), nil
}

func (l *link) relay() *relay {
	r, behind := new(relay), l.address
	listener := must(new(net.ListenConfig).Listen(l.t.Context(), "tcp", "127.0.0.1:0"))
	var running sync.WaitGroup
	running.Go(func() {
		for near, err := listener.Accept(); err == nil; near, err = listener.Accept() {
			far, err := new(net.Dialer).DialContext(l.t.Context(), "tcp", behind)
			if err != nil {
				_ = near.Close()
				continue
			}
			hangUp := func() { _ = errors.Join(near.Close(), far.Close()) }
			context.AfterFunc(l.t.Context(), hangUp)
			for from, to := range map[net.Conn]net.Conn{near: far, far: near} {
				running.Go(func() { _, _ = io.Copy(io.MultiWriter(r, to), from); hangUp() })
			}
		}
	})
	l.address = listener.Addr().String()
	l.t.Cleanup(func() { testbed.Check(l.t, listener.Close()); running.Wait() })
	return r
}

// outlet is a session with a client, as a copier.Sink.
type outlet struct {
	ctx     context.Context
	client  *transfer.Client
	session transfer.Session
}

func (o outlet) Sync() error { return o.client.Sync(o.ctx, o.session) }
func (o outlet) WriteAt(p []byte, at int64) (int, error) {
	return len(p), o.client.Write(o.ctx, o.session, at, int64(len(p)), bytes.NewReader(p))
}

func TestACutLinkResumesAndCarriesNothingInTheClear(t *testing.T) {
	const secret = "a tenant's precious row"
	source, l := make(memory, size), newLink(t, newServer(), "one")
	must(rand.NewChaCha8([32]byte{}).Read(source))
	for at := int64(0); at < size; at += 4 * units.Ki {
		copy(source[at:], secret)
	}
	r := l.relay()
	c, s := l.client(), must(copier.Copy{From: source, Size: size, Key: l.id, Progress: func(int64, int64) {}}.Open())
	defer s.Close()
	attempt := func(session transfer.Session, budget int64) error {
		r.budget.Store(budget)
		if err := c.Begin(t.Context(), session, transfer.Offer{}, func(sums io.Reader) error { return s.Resume(outlet{t.Context(), c, session}, sums) }); err != nil {
			return err
		}
		result, err := s.Finish(t.Context())
		if err != nil {
			return err
		}
		return c.Finish(t.Context(), session, transfer.Summary{Digest: result.Digest})
	}
	if err := attempt("first", size*3/4); err == nil || errors.Is(err, model.ErrInvalid) || l.stored.Load() == 0 {
		t.Fatalf("a cut link gave %v, after %d bytes", err, l.stored.Load())
	}
	testbed.Eventually(t, func() error { return attempt(transfer.Session(fmt.Sprint(l.calls.Load())), 2*size) })
	l.mu.Lock()
	defer l.mu.Unlock()
	if !bytes.Equal(l.data, source) || l.stored.Load() != size || l.finished.Digest != l.replica.Digest() {
		t.Errorf("%d bytes were stored for %d, and the copy is right: %v", l.stored.Load(), size, bytes.Equal(l.data, source))
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if int64(len(r.seen)) < size || bytes.Contains(r.seen, []byte(secret)) {
		t.Errorf("%d bytes crossed the relay, with the data among them or beside it", len(r.seen))
	}
}
