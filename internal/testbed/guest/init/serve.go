package main

import (
	"context"
	"encoding/gob"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"strings"
	"time"

	"berth.io/berth/internal/testbed/guest/wire"
)

func serve() error {
	listener, err := net.ListenTCP("tcp4", &net.TCPAddr{IP: net.ParseIP(wire.Address), Port: wire.Port})
	if err != nil {
		return err
	}
	fmt.Println(wire.Ready)
	for {
		conn, err := listener.Accept()
		if err != nil {
			return err
		}
		go run(conn)
	}
}

// run serves one request.
func run(conn net.Conn) {
	defer conn.Close()
	var request wire.Request
	if err := gob.NewDecoder(conn).Decode(&request); err != nil || len(request.Args) == 0 {
		return
	}
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	go func() {
		_, _ = io.Copy(io.Discard, conn) // However it ends, the host has gone.
		cancel()
	}()
	events := gob.NewEncoder(conn)
	cmd := exec.CommandContext(ctx, request.Args[0], request.Args[1:]...)
	cmd.Env, cmd.Dir, cmd.Stdin = append(os.Environ(), request.Env...), request.Dir, strings.NewReader(request.Stdin)
	cmd.Stdout = output(func(p []byte) error { return events.Encode(wire.Event{Stdout: p}) })
	cmd.Stderr = output(func(p []byte) error { return events.Encode(wire.Event{Stderr: p}) })
	cmd.WaitDelay = 10 * time.Second
	last := wire.Event{Exited: true, Status: 127}
	if err := cmd.Run(); cmd.ProcessState == nil {
		last.Stderr = []byte(err.Error())
	} else {
		last.Status = cmd.ProcessState.ExitCode()
	}
	_ = events.Encode(last) // Nobody is left to tell.
}

type output func([]byte) error

func (o output) Write(p []byte) (int, error) { return len(p), o(p) }
