package transfer

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"sync"
)

// batchBytes is how much of a request's body is sent with one system call.
const batchBytes = 256 << 10

// batched is a TLS connection that sends all the records of one Write together. By itself, crypto/tls makes a system call for each 16 KiB.
type batched struct {
	net.Conn
	wire *wire
	// piece is ReadFrom's buffer.
	piece []byte
}

// dialBatched returns a connection once its handshake is done.
func dialBatched(ctx context.Context, dialer *net.Dialer, address string, config *tls.Config) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, silence)
	defer cancel()
	plain, err := dialer.DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	w := &wire{Conn: plain}
	conn := tls.Client(w, config)
	if err := conn.HandshakeContext(ctx); err != nil {
		return nil, errors.Join(err, plain.Close())
	}
	return &batched{conn, w, make([]byte, batchBytes)}, nil
}

func (b *batched) Write(p []byte) (int, error) {
	b.wire.hold()
	n, err := b.Conn.Write(p)
	return n, errors.Join(err, b.wire.flush())
}

// ReadFrom is how a transport sends a body.
func (b *batched) ReadFrom(body io.Reader) (int64, error) {
	return io.CopyBuffer(struct{ io.Writer }{b}, body, b.piece)
}

// Close sends no alert, which would wait behind a flush on a dead link. Each message has its own length.
func (b *batched) Close() error { return b.wire.Close() }

// wire keeps what is written between hold and flush.
type wire struct {
	net.Conn
	mu      sync.Mutex
	holding bool
	held    []byte
}

func (w *wire) hold() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.holding = true
}

func (w *wire) Write(p []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if !w.holding {
		return w.Conn.Write(p)
	}
	w.held = append(w.held, p...)
	return len(p), nil
}

func (w *wire) flush() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	_, err := w.Conn.Write(w.held)
	w.held, w.holding = w.held[:0], false
	return err
}
