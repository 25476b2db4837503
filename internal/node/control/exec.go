package control

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"sync/atomic"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/remotecommand"
	clientspdy "k8s.io/client-go/transport/spdy"
	"k8s.io/streaming/pkg/httpstream"
	"k8s.io/streaming/pkg/httpstream/spdy"

	"berth.io/berth/internal/base/socket"
)

var errNoStatus = errors.New("the connection to the node ended before the command's status came; its input and output may be incomplete")

// Exec runs argv in the container. A status other than 0 is client-go's exec.ExitError.
// Unlike client-go, it fails if a stream does, or if no status arrives.
func (c Container) Exec(ctx context.Context, argv []string, streams remotecommand.StreamOptions) error {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	conn, err := socket.Dial(ctx, c.Kubelet.APISocket())
	if err != nil {
		return err
	}
	defer conn.Close()
	// Only dropping the connection tells the node that the input is cut short. client-go would end it in good order.
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	abort := func(err error) { fail(err); _ = conn.Close() }
	if streams.Stdin != nil {
		streams.Stdin = checkedReader{streams.Stdin, abort}
	}
	for _, output := range []*io.Writer{&streams.Stdout, &streams.Stderr} {
		if *output != nil {
			*output = checkedWriter{*output, abort}
		}
	}

	transport, err := spdy.NewRoundTripperWithConfig(spdy.RoundTripperConfig{UpgradeTransport: &http.Transport{
		DialContext: func(context.Context, string, string) (net.Conn, error) { return conn, nil },
	}})
	if err != nil {
		return err
	}
	upgrader := &statusUpgrader{UpgradeRoundTripper: transport}
	executor, err := remotecommand.NewSPDYExecutorRejectRedirects(transport, clientspdy.NewUpgraderForStreaming(upgrader), http.MethodPost, c.url("exec", url.Values{
		"command": argv, "input": {strconv.FormatBool(streams.Stdin != nil)}, "output": {"true"}, "error": {"true"}, "tty": {strconv.FormatBool(streams.Tty)},
	}))
	if err != nil {
		return err
	}
	if err = executor.StreamWithContext(context.WithoutCancel(ctx), streams); err == nil && !upgrader.answered.Load() {
		err = errNoStatus
	}
	return cmp.Or(context.Cause(ctx), err)
}

type checkedReader struct {
	from  io.Reader
	abort func(error)
}

func (r checkedReader) Read(p []byte) (int, error) {
	n, err := r.from.Read(p)
	if err != nil && !errors.Is(err, io.EOF) {
		r.abort(fmt.Errorf("read the command's input: %w", err))
		return n, io.EOF // Anything else, client-go would log.
	}
	return n, err
}

type checkedWriter struct {
	to    io.Writer
	abort func(error)
}

func (w checkedWriter) Write(p []byte) (int, error) {
	if _, err := w.to.Write(p); err != nil {
		w.abort(fmt.Errorf("write the command's output: %w", err))
	}
	return len(p), nil
}

// statusUpgrader notes whether a status came. client-go takes silence for success.
type statusUpgrader struct {
	httpstream.UpgradeRoundTripper
	answered atomic.Bool
}

func (u *statusUpgrader) NewConnection(response *http.Response) (httpstream.Connection, error) {
	conn, err := u.UpgradeRoundTripper.NewConnection(response)
	if err != nil {
		return nil, err
	}
	return statusConnection{conn, &u.answered}, nil
}

type statusConnection struct {
	httpstream.Connection
	answered *atomic.Bool
}

func (c statusConnection) CreateStream(headers http.Header) (httpstream.Stream, error) {
	stream, err := c.Connection.CreateStream(headers)
	if err != nil {
		return nil, err
	}
	switch headers.Get(corev1.StreamType) {
	case corev1.StreamTypeError:
		return statusStream{stream, c.answered}, nil
	case corev1.StreamTypeStdin:
		return inputStream{stream}, nil
	}
	return stream, nil
}

type statusStream struct {
	httpstream.Stream
	answered *atomic.Bool
}

func (s statusStream) Read(p []byte) (int, error) {
	n, err := s.Stream.Read(p)
	if n > 0 {
		s.answered.Store(true)
	}
	return n, err
}

// inputStream keeps client-go from logging input that a command left unread. The
// status, or the lack of one, says whether that was a failure.
type inputStream struct{ httpstream.Stream }

func (s inputStream) Write(p []byte) (int, error) {
	_, _ = s.Stream.Write(p)
	return len(p), nil
}
