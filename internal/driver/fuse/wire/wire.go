// Package wire is what the fusermount stand-in and the agent say to each other: one request and one reply
// on a connection. A running container keeps the stand-in that it started with, so every agent must
// understand the requests of all earlier releases.
package wire

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	// ContainerDir is where a container sees the directory of the agent's socket.
	ContainerDir = "/dev/berth-fuse"
	// SocketName is the socket's name in that directory.
	SocketName = "socket"
	// MaxRequest is the most bytes that a request may have.
	MaxRequest = 8 << 10
)

// Request asks for exactly one of its fields. Its descriptors are numbers in the caller's process,
// and are not sent: closing a file that came from a pod could wait for that pod's daemon.
type Request struct {
	Mount   *Mount   `json:"mount,omitempty"`
	Unmount *Unmount `json:"unmount,omitempty"`
}

// Mount asks for a mount. The reply comes with its descriptor of /dev/fuse.
type Mount struct {
	// Point is a descriptor of the mount point.
	Point   uint16 `json:"point"`
	Options string `json:"options"`
}

// Unmount names a mount by its directory, since a descriptor of the mount itself would keep it busy.
type Unmount struct {
	// Parent is a descriptor of the directory that has Name.
	Parent uint16 `json:"parent"`
	Name   []byte `json:"name"`
	Lazy   bool   `json:"lazy,omitempty"`
}

// ReadRequest reads to the end of input, which it does not trust.
func ReadRequest(input io.Reader) (request Request, _ error) {
	data, err := io.ReadAll(io.LimitReader(input, MaxRequest+1))
	if err != nil {
		return Request{}, fmt.Errorf("read the request: %w", err)
	}
	if len(data) > MaxRequest {
		return Request{}, fmt.Errorf("the request is longer than the limit of %d bytes", MaxRequest)
	}
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(&request); err != nil {
		return Request{}, fmt.Errorf("the request is not understood: %w", err)
	}
	if (request.Mount == nil) == (request.Unmount == nil) {
		return Request{}, errors.New("a request must either mount or unmount")
	}
	if u := request.Unmount; u != nil {
		if name := string(u.Name); name == "" || name == "." || name == ".." || strings.ContainsAny(name, "/\x00") {
			return Request{}, fmt.Errorf("%q is not the name of a file", name)
		}
	}
	return request, nil
}

type reply struct {
	Error string `json:"error,omitempty"`
}

// Reply sends the outcome of a request, and with it the descriptors. It never blocks.
func Reply(conn int, failure error, descriptors ...int) error {
	var r reply
	if failure != nil {
		r.Error = failure.Error()
	}
	data, err := json.Marshal(r)
	if err != nil {
		return err
	}
	var rights []byte
	if len(descriptors) > 0 {
		rights = unix.UnixRights(descriptors...)
	}
	return unix.Sendmsg(conn, data, rights, nil, unix.MSG_NOSIGNAL|unix.MSG_DONTWAIT)
}

// ErrNoReply means that the agent closed the connection unanswered, as it does when it stops.
var ErrNoReply = errors.New("it did not reply")

// Call sends a request on a new connection, and returns the descriptors of the reply.
func Call(conn int, request Request) (descriptors []int, _ error) {
	data, err := json.Marshal(request)
	if err != nil {
		return nil, err
	}
	// The agent may have refused without reading, and its reply then says why.
	_ = unix.Sendmsg(conn, data, nil, nil, unix.MSG_NOSIGNAL)
	_ = unix.Shutdown(conn, unix.SHUT_WR)
	data, control := make([]byte, 8*MaxRequest), make([]byte, unix.CmsgSpace(4))
	n, controlLength, _, _, err := unix.Recvmsg(conn, data, control, unix.MSG_CMSG_CLOEXEC)
	if err != nil || n == 0 {
		return nil, ErrNoReply
	}
	var r reply
	if err := json.Unmarshal(data[:n], &r); err != nil {
		return nil, fmt.Errorf("the agent's reply is not understood: %w", err)
	}
	if r.Error != "" {
		return nil, errors.New(r.Error)
	}
	messages, err := unix.ParseSocketControlMessage(control[:controlLength])
	if len(messages) == 0 {
		return nil, err
	}
	return unix.ParseUnixRights(&messages[0])
}
