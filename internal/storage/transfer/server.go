package transfer

import (
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"strconv"
	"sync"
	"time"

	"berth.io/berth/internal/model"
)

const mostMessageBytes = 4096

// Inlet is what one peer may write to.
type Inlet struct {
	Own    Key
	Peer   PublicKey
	Target Target
}

// Server lets peers reach the Targets of a node. It listens only while it has any. It is safe for concurrent use.
type Server struct {
	Log *slog.Logger
	// Silence, if set, replaces how long a peer may stall in the middle of a call, which keeps its Target from ending.
	Silence time.Duration

	mu     sync.Mutex
	inlets map[string]Inlet
	server *http.Server
	// served is closed once server no longer listens.
	served  chan struct{}
	address string
}

// Open lets a transfer's peer in, in place of any other, and returns the address that is listened at. That is the one given, unless it listens already.
func (s *Server) Open(ctx context.Context, address, id string, inlet Inlet) (string, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.server == nil {
		listener, err := (&net.ListenConfig{KeepAliveConfig: keepAlive}).Listen(ctx, "tcp", address)
		if err != nil {
			return "", fmt.Errorf("listen for the other node's agent: %w", err)
		}
		server := &http.Server{
			Handler: s.routes(), ReadHeaderTimeout: silence, IdleTimeout: 6 * silence, MaxHeaderBytes: mostMessageBytes,
			ErrorLog: slog.NewLogLogger(s.Log.Handler(), slog.LevelDebug),
		}
		served := make(chan struct{})
		s.server, s.served, s.address, s.inlets = server, served, listener.Addr().String(), map[string]Inlet{}
		go func() {
			defer close(served)
			_ = server.Serve(tls.NewListener(listener, &tls.Config{MinVersion: tls.VersionTLS13, GetConfigForClient: s.greet}))
		}() // Close ends it.
	}
	s.inlets[id] = inlet
	return s.address, nil
}

// Close lets a transfer's peer in no more.
func (s *Server) Close(id string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if delete(s.inlets, id); len(s.inlets) == 0 && s.server != nil {
		_ = s.server.Close() // Nothing of it is wanted any more.
		<-s.served
		s.server = nil
	}
}

func (s *Server) inlet(id string) (Inlet, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if inlet, open := s.inlets[id]; open {
		return inlet, nil
	}
	return Inlet{}, errStranger
}

func (s *Server) greet(hello *tls.ClientHelloInfo) (*tls.Config, error) {
	inlet, err := s.inlet(hello.ServerName)
	if err != nil {
		return nil, err
	}
	return inlet.Own.config(inlet.Peer), nil
}

type call struct {
	Target
	stream  stream
	request *http.Request
	session Session
}

// stream reads a request and writes its response, and gives up on a peer that is connected and does neither.
type stream struct {
	body     io.Reader
	response http.ResponseWriter
	silence  time.Duration
}

func (s stream) Read(p []byte) (int, error) {
	if err := http.NewResponseController(s.response).SetReadDeadline(time.Now().Add(s.silence)); err != nil {
		return 0, err
	}
	return s.body.Read(p)
}

func (s stream) Write(p []byte) (written int, err error) {
	const pieceBytes = 64 << 10
	for n := 0; written < len(p) && err == nil; written += n {
		if n, err = 0, http.NewResponseController(s.response).SetWriteDeadline(time.Now().Add(s.silence)); err == nil {
			n, err = s.response.Write(p[written:min(written+pieceBytes, len(p))])
		}
	}
	return written, err
}

func (c call) decode(message any) error {
	return json.NewDecoder(io.LimitReader(c.request.Body, mostMessageBytes)).Decode(message)
}

func (s *Server) routes() http.Handler {
	mux := http.NewServeMux()
	s.handle(mux, "begin", func(ctx context.Context, c call) error {
		var offer Offer
		if err := c.decode(&offer); err != nil {
			return err
		}
		return c.Begin(ctx, c.session, offer, func(sums io.Reader) error {
			_, _ = io.Copy(c.stream, sums) // The sender notices if any is missing.
			return nil
		})
	})
	s.handle(mux, "write/{offset}", func(ctx context.Context, c call) error {
		offset, err := strconv.ParseInt(c.request.PathValue("offset"), 10, 64)
		if err != nil {
			return err
		}
		return c.Write(ctx, c.session, offset, c.request.ContentLength, c.stream)
	})
	s.handle(mux, "sync", func(ctx context.Context, c call) error { return c.Sync(ctx, c.session) })
	s.handle(mux, "finish", func(ctx context.Context, c call) error {
		var summary Summary
		if err := c.decode(&summary); err != nil {
			return err
		}
		return c.Finish(ctx, c.session, summary)
	})
	return mux
}

func (s *Server) handle(mux *http.ServeMux, verb string, serve func(context.Context, call) error) {
	mux.HandleFunc("POST /v1/{session}/"+verb, func(w http.ResponseWriter, r *http.Request) {
		// A connection may outlast the pin that let it in.
		inlet, err := s.inlet(r.TLS.ServerName)
		if err == nil {
			err = inlet.Peer.check(*r.TLS)
		}
		c := call{inlet.Target, stream{r.Body, w, cmp.Or(s.Silence, silence)}, r, Session(r.PathValue("session"))}
		if err != nil {
			http.Error(w, err.Error(), http.StatusForbidden)
		} else if err := serve(r.Context(), c); errors.Is(err, model.ErrInvalid) {
			http.Error(w, err.Error(), http.StatusUnprocessableEntity)
		} else if err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
		}
	})
}
