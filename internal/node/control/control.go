// Package control is the command line's private API to a running berth: JSON over
// HTTP, on a socket that only root can reach. It promises other programs nothing.
package control

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"path/filepath"
	"strings"
	"syscall"

	"berth.io/berth/internal/base/socket"
)

// ErrNotRunning means that no berth serves the root.
var ErrNotRunning = errors.New("no berth is running")

// Socket returns where the berth of a root listens.
func Socket(root string) string { return filepath.Join(root, "control.sock") }

// InputError is a fault of what the user asked for. It crosses the socket as such.
type InputError struct{ error }

func (e InputError) Unwrap() error { return e.error }

// BadInput marks err, unless it is nil, as an InputError.
func BadInput(err error) error {
	if err == nil {
		return nil
	}
	return InputError{err}
}

// Route is one call, by its path.
type Route[Request, Reply any] string

// Handle makes mux answer the route with serve.
func (route Route[Request, Reply]) Handle(mux *http.ServeMux, serve func(context.Context, Request) (Reply, error)) {
	mux.HandleFunc("POST "+string(route), func(w http.ResponseWriter, r *http.Request) {
		var request Request
		var reply Reply
		body, err := io.ReadAll(r.Body)
		if err == nil {
			err = json.Unmarshal(body, &request)
		}
		if err == nil {
			reply, err = serve(r.Context(), request)
		}
		if err != nil {
			refuse(w, err)
		} else {
			_ = json.NewEncoder(w).Encode(reply) // It fails only if the caller has gone.
		}
	})
}

// Call asks the berth that serves root.
func (route Route[Request, Reply]) Call(ctx context.Context, root string, request Request) (reply Reply, err error) {
	answer, err := post(ctx, root, string(route), request)
	if err != nil {
		return reply, err
	}
	defer answer.Close()
	return reply, json.NewDecoder(answer).Decode(&reply)
}

func post[Request any](ctx context.Context, root, route string, request Request) (io.ReadCloser, error) {
	body, err := json.Marshal(request)
	if err != nil {
		return nil, err
	}
	response, err := send(ctx, root, route, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	return bodyOf(response)
}

func send(ctx context.Context, root, route string, body io.Reader) (*http.Response, error) {
	call, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://berth"+route, body)
	if err != nil {
		return nil, err
	}
	path := Socket(root)
	if strings.HasPrefix(route, agentRoutes) {
		path = AgentSocket(root)
	}
	response, err := socket.HTTPTransport(path).RoundTrip(call)
	switch {
	case errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ECONNREFUSED):
		return nil, fmt.Errorf("%w on %s; start berth node, or give its --root", ErrNotRunning, root)
	case errors.Is(err, fs.ErrPermission):
		return nil, fmt.Errorf("only root may use the berth on %s: %w", root, fs.ErrPermission)
	case err != nil:
		return nil, fmt.Errorf("the berth on %s has not answered, and may have done part of it or still be at work; see berth jobs: %w", root, err)
	}
	return response, nil
}

// bodyOf returns the body of a response, or else the error that it carries.
func bodyOf(response *http.Response) (io.ReadCloser, error) {
	if response.StatusCode == http.StatusOK {
		return response.Body, nil
	}
	defer response.Body.Close()
	text, _ := io.ReadAll(response.Body) // What was read is the best account there is.
	err := errors.New(strings.TrimSpace(string(text)))
	if response.StatusCode == http.StatusBadRequest {
		return nil, BadInput(err)
	}
	return nil, err
}

// Nothing is an empty request or reply.
type Nothing struct{}

// Feed is a call that reports events until it ends, by its path.
type Feed[Request, Event any] string

// message is one line of a feed. The last has no Event.
type message[Event any] struct {
	Event   *Event `json:",omitempty"`
	Failure string `json:",omitempty"`
	// BadInput says that the Failure is an InputError.
	BadInput bool `json:",omitempty"`
}

// Handle makes mux answer the feed with serve.
func (feed Feed[Request, Event]) Handle(mux *http.ServeMux, serve func(context.Context, Request, func(Event)) error) {
	mux.HandleFunc("POST "+string(feed), func(w http.ResponseWriter, r *http.Request) {
		// These fail only if the caller has gone, which ends the context.
		send := func(m message[Event]) {
			_ = json.NewEncoder(w).Encode(m)
			_ = http.NewResponseController(w).Flush()
		}
		var request Request
		body, err := io.ReadAll(r.Body)
		if err == nil {
			err = json.Unmarshal(body, &request)
		}
		if err == nil {
			err = serve(r.Context(), request, func(event Event) { send(message[Event]{Event: &event}) })
		}
		var last message[Event]
		if err != nil {
			last.Failure = err.Error()
			_, last.BadInput = errors.AsType[InputError](err)
		}
		send(last)
	})
}

// Follow asks the berth that serves root, and calls each with every event.
func (feed Feed[Request, Event]) Follow(ctx context.Context, root string, request Request, each func(Event)) error {
	answer, err := post(ctx, root, string(feed), request)
	if err != nil {
		return err
	}
	defer answer.Close()
	for lines := json.NewDecoder(answer); ; {
		var m message[Event]
		switch err := lines.Decode(&m); {
		case err != nil:
			return fmt.Errorf("the berth on %s stopped answering: %w", root, err)
		case m.BadInput:
			return BadInput(errors.New(m.Failure))
		case m.Failure != "":
			return errors.New(m.Failure)
		case m.Event == nil:
			return nil
		}
		each(*m.Event)
	}
}
