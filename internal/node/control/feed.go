package control

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
)

// Feed is a call that reports events until it ends, by its path.
type Feed[Request, Event any] string

// message is one line of a feed. The last has no Event.
type message[Event any] struct {
	Event   *Event `json:",omitempty"`
	Failure string `json:",omitempty"`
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
		case m.Failure != "":
			return errors.New(m.Failure)
		case m.Event == nil:
			return nil
		}
		each(*m.Event)
	}
}
