package transfer

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/model"
)

// silence is how long either end waits on a link that has gone dead.
const silence = 20 * time.Second

var keepAlive = net.KeepAliveConfig{Enable: true, Idle: silence / 4, Interval: silence / 4, Count: 3}

// Client is a Target on another node.
type Client struct {
	address   string
	transport *http.Transport
}

// NewClient returns the Target of a transfer at an address, whose owner must have the peer's key. It makes no call.
func NewClient(id, address string, own Key, peer PublicKey) *Client {
	config := own.config(peer)
	config.ServerName = id
	// Keep-alives are not sent while data waits to be acknowledged.
	dialer := &net.Dialer{Timeout: silence, KeepAliveConfig: keepAlive, Control: func(_, _ string, conn syscall.RawConn) (err error) {
		failure := conn.Control(func(fd uintptr) {
			err = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(silence.Milliseconds()))
		})
		return errors.Join(failure, err)
	}}
	dial := func(ctx context.Context, _, _ string) (net.Conn, error) {
		return dialBatched(ctx, dialer, address, config)
	}
	return &Client{address, &http.Transport{DialTLSContext: dial, MaxIdleConnsPerHost: 8, IdleConnTimeout: time.Minute}}
}

// Close ends the connections that are idle.
func (c *Client) Close() { c.transport.CloseIdleConnections() }

// Begin implements Target.
func (c *Client) Begin(ctx context.Context, session Session, offer Offer, read func(sums io.Reader) error) error {
	return c.post(ctx, session, "begin", offer, read)
}

// Write implements Target.
func (c *Client) Write(ctx context.Context, session Session, offset, length int64, data io.Reader) error {
	body := &lent{Reader: data, returned: make(chan struct{})}
	request, err := c.request(ctx, session, fmt.Sprint("write/", offset), body)
	if err != nil {
		return err
	}
	request.ContentLength = length
	defer func() { <-body.returned }()
	return c.do(request, nil)
}

// lent is a request's body whose memory the caller wants back. A transport may read it after it has failed, until it closes it.
type lent struct {
	io.Reader
	returned chan struct{}
	once     sync.Once
}

func (l *lent) Close() error {
	l.once.Do(func() { close(l.returned) })
	return nil
}

// Sync implements Target.
func (c *Client) Sync(ctx context.Context, session Session) error {
	return c.post(ctx, session, "sync", struct{}{}, nil)
}

// Finish implements Target.
func (c *Client) Finish(ctx context.Context, session Session, summary Summary) error {
	return c.post(ctx, session, "finish", summary, nil)
}

func (c *Client) request(ctx context.Context, session Session, verb string, body io.Reader) (*http.Request, error) {
	return http.NewRequestWithContext(ctx, http.MethodPost, (&url.URL{Scheme: "https", Host: c.address, Path: "/v1/" + string(session) + "/" + verb}).String(), body)
}

func (c *Client) post(ctx context.Context, session Session, verb string, message any, read func(io.Reader) error) error {
	text, err := json.Marshal(message)
	if err != nil {
		return err
	}
	request, err := c.request(ctx, session, verb, bytes.NewReader(text))
	if err != nil {
		return err
	}
	return c.do(request, read)
}

func (c *Client) do(request *http.Request, read func(io.Reader) error) error {
	response, err := c.transport.RoundTrip(request)
	if err != nil {
		return fmt.Errorf("cannot reach the agent at %s: %w", c.address, err)
	}
	defer response.Body.Close()
	if response.StatusCode == http.StatusOK {
		if read == nil {
			return nil
		}
		return read(response.Body)
	}
	text, _ := io.ReadAll(io.LimitReader(response.Body, mostMessageBytes)) // What was read is the best account there is.
	return refusal{strings.TrimSpace(string(text)), response.StatusCode == http.StatusUnprocessableEntity}
}

// refusal is an error of the other end.
type refusal struct {
	text  string
	final bool
}

func (r refusal) Error() string        { return r.text }
func (r refusal) Is(target error) bool { return r.final && target == model.ErrInvalid }
