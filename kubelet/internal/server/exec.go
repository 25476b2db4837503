package server

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/cri-streaming/pkg/streaming/remotecommand"
	"k8s.io/streaming/pkg/httpstream/wsstream"
	utilexec "k8s.io/utils/exec"

	"berth.io/berth/kubelet/internal/cri"
)

// idleTimeout is containerd's default for its own streams.
const idleTimeout = 4 * time.Hour

var errClientGone = errors.New("the client has gone")

// serveCommand runs a command that has no terminal.
func serveCommand(w http.ResponseWriter, r *http.Request, runtime *cri.Runtime, id string, argv []string, streams remotecommand.Options) {
	ctx, cancel := context.WithCancel(context.WithoutCancel(r.Context()))
	defer cancel()
	upgrade := upgrade{ResponseWriter: w, lost: cancel, halfClose: wsstream.IsWebSocketRequest(r)}
	remotecommand.ServeExec(upgrade, r.WithContext(ctx), executor{runtime, streams}, "", "", id, argv, &streams,
		idleTimeout, remotecommand.DefaultStreamCreationTimeout, remotecommand.SupportedStreamingProtocols)
}

type executor struct {
	runtime *cri.Runtime
	wanted  remotecommand.Options
}

func (e executor) ExecInContainer(ctx context.Context, _, _, id string, argv []string, stdin io.Reader, stdout, stderr io.WriteCloser,
	_ bool, _ <-chan remotecommand.TerminalSize, _ time.Duration,
) error {
	command := cri.Command{ContainerID: id, Argv: argv, Stdout: stdout, Stderr: stderr}
	if e.wanted.Stdin {
		command.Stdin = input{stdin, ctx.Done()}
	}
	status, err := e.runtime.Exec(ctx, command)
	if err == nil && status != 0 {
		return utilexec.CodeExitError{Err: fmt.Errorf("%q exited with %d", argv, status), Code: status}
	}
	return err
}

// input tells the end of a stream from the loss of its connection, which the stream itself does not.
type input struct {
	stream io.Reader
	lost   <-chan struct{}
}

func (i input) Read(p []byte) (int, error) {
	n, err := i.stream.Read(p)
	if err != nil {
		select {
		case <-i.lost:
			err = errClientGone
		default:
		}
	}
	return n, err
}

// upgrade hands out its connection as a lingering one.
type upgrade struct {
	http.ResponseWriter
	lost      func()
	halfClose bool
}

func (u upgrade) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	conn, buffers, err := http.NewResponseController(u.ResponseWriter).Hijack()
	if err != nil {
		return nil, nil, err
	}
	l := &lingering{Conn: conn, reader: buffers.Reader, lost: u.lost, halfClose: u.halfClose}
	return l, bufio.NewReadWriter(bufio.NewReader(l), buffers.Writer), nil
}

// lingering is a connection that stays open until the client has closed it. Otherwise
// input or a ping that came later would reset it, and drop the output and status still on their way.
type lingering struct {
	net.Conn
	lost func()
	// halfClose is for clients that wait for the server to close first.
	halfClose bool
	closed    atomic.Bool

	reading sync.Mutex
	reader  io.Reader
}

func (l *lingering) Read(p []byte) (int, error) {
	if l.closed.Load() {
		return 0, net.ErrClosed
	}
	l.reading.Lock()
	defer l.reading.Unlock()
	n, err := l.reader.Read(p)
	if err != nil {
		l.lost()
	}
	return n, err
}

func (l *lingering) Close() error {
	if l.closed.Swap(true) {
		return nil
	}
	l.lost()
	go func() {
		defer l.Conn.Close()
		_ = l.SetDeadline(time.Now().Add(idleTimeout)) // It fails only if the connection has ended.
		if half, ok := l.Conn.(interface{ CloseWrite() error }); ok && l.halfClose {
			_ = half.CloseWrite()
		}
		l.reading.Lock()
		defer l.reading.Unlock()
		_, _ = io.Copy(io.Discard, l.reader)
	}()
	return nil
}
