package control

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"
)

// The routes of an agent that carry a volume.
const (
	Export Download[ExportRequest]       = agentRoutes + "export"
	Import Upload[ImportRequest, string] = agentRoutes + "import"
)

// ExportRequest asks for a volume as a stream.
type ExportRequest struct {
	// Namespace and Name are those of a claim, or of a VolumeSnapshot if Snapshot is set. Otherwise Volume names it.
	Namespace, Name, Volume string
	Snapshot                bool
	WithFreeBlocks          bool
}

// ImportRequest asks for a stream to become a new volume. The stream's header gives what it lacks. The reply says what was made.
type ImportRequest struct {
	Namespace, Claim, Class string
	// Pool is for a cluster's node, which knows no class.
	Pool string
}

// failureTrailer has the error that ends a Download after it has begun.
const failureTrailer = "Berth-Failure"

// Download is a call whose reply is a stream of bytes, by its path.
type Download[Request any] string

// Handle makes mux answer with what serve writes. Closing that writer interrupts a write.
func (d Download[Request]) Handle(mux *http.ServeMux, serve func(context.Context, Request, io.WriteCloser) error) {
	mux.HandleFunc("POST "+string(d), func(w http.ResponseWriter, r *http.Request) {
		var request Request
		to := &replyStream{w: w}
		body, err := io.ReadAll(r.Body)
		if err == nil {
			err = json.Unmarshal(body, &request)
		}
		if w.Header().Set("Trailer", failureTrailer); err == nil {
			err = serve(r.Context(), request, to)
		}
		if err != nil && to.begun {
			w.Header().Set(failureTrailer, strings.Join(strings.Fields(err.Error()), " "))
		} else if err != nil {
			refuse(w, err)
		}
	})
}

type replyStream struct {
	w     http.ResponseWriter
	begun bool
}

func (s *replyStream) Write(data []byte) (int, error) { s.begun = true; return s.w.Write(data) }

// Close leaves a caller that is still reading a moment to learn why.
func (s *replyStream) Close() error {
	return http.NewResponseController(s.w).SetWriteDeadline(time.Now().Add(time.Second))
}

func refuse(w http.ResponseWriter, err error) {
	status := http.StatusInternalServerError
	if _, bad := errors.AsType[InputError](err); bad {
		status = http.StatusBadRequest
	}
	http.Error(w, err.Error(), status)
}

// Open asks the berth that serves root. The stream ends with io.EOF only if that has succeeded.
func (d Download[Request]) Open(ctx context.Context, root string, request Request) (io.ReadCloser, error) {
	body, err := json.Marshal(request)
	if err != nil {
		return nil, err
	}
	response, err := send(ctx, root, string(d), bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	if _, err := bodyOf(response); err != nil {
		return nil, err
	}
	return download{response.Body, response, root}, nil
}

type download struct {
	io.ReadCloser
	response *http.Response
	root     string
}

func (d download) Read(data []byte) (int, error) {
	n, err := d.ReadCloser.Read(data)
	switch failure := d.response.Trailer.Get(failureTrailer); {
	case err == nil:
	case failure != "":
		err = errors.New(failure)
	case !errors.Is(err, io.EOF):
		err = fmt.Errorf("the berth on %s stopped answering: %w", d.root, err)
	}
	return n, err
}

// Upload is a call whose request is followed by a stream of bytes, by its path.
type Upload[Request, Reply any] string

// Handle makes mux answer with serve. Closing its reader interrupts a read.
func (u Upload[Request, Reply]) Handle(mux *http.ServeMux, serve func(context.Context, Request, io.ReadCloser) (Reply, error)) {
	mux.HandleFunc("POST "+string(u), func(w http.ResponseWriter, r *http.Request) {
		var request Request
		var reply Reply
		// Without this, a refusal would wait for more of a stream that may be slow to come.
		err := http.NewResponseController(w).EnableFullDuplex()
		from := requestStream{bufio.NewReader(r.Body), w}
		line, unread := from.ReadSlice('\n')
		if err = errors.Join(err, unread); err == nil {
			err = json.Unmarshal(line, &request)
		}
		if err == nil {
			reply, err = serve(r.Context(), request, from)
		}
		if err != nil {
			refuse(w, err)
		} else {
			_ = json.NewEncoder(w).Encode(reply) // It fails only if the caller has gone.
		}
	})
}

type requestStream struct {
	*bufio.Reader
	w http.ResponseWriter
}

func (s requestStream) Close() error {
	return http.NewResponseController(s.w).SetReadDeadline(time.Now())
}

// Send gives the berth that serves root all that from has.
func (u Upload[Request, Reply]) Send(ctx context.Context, root string, request Request, from io.Reader) (reply Reply, _ error) {
	line, err := json.Marshal(request)
	if err != nil {
		return reply, err
	}
	// A read of from cannot be interrupted, and must not keep the call from ending.
	body, feed := io.Pipe()
	defer body.Close()
	defer context.AfterFunc(ctx, func() { body.CloseWithError(ctx.Err()) })()
	go func() {
		_, err := feed.Write(append(line, '\n'))
		if err == nil {
			_, err = io.Copy(feed, from)
		}
		feed.CloseWithError(err)
	}()
	response, err := send(ctx, root, string(u), body)
	if err != nil {
		return reply, err
	}
	answer, err := bodyOf(response)
	if err != nil {
		return reply, err
	}
	defer answer.Close()
	return reply, json.NewDecoder(answer).Decode(&reply)
}
