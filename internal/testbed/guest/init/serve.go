package main

import (
	"context"
	"encoding/gob"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"strings"
	"time"

	"berth.io/berth/internal/testbed/guest/wire"
)

// prepare mounts the host's directories, and waits for the boot to end.
func prepare() error {
	const share = "trans=virtio,version=9p2000.L,msize=524288,cache="
	err := mount("shared", wire.SharedDir, "9p", share+"mmap")
	for _, parameter := range wire.CommandLine("/proc") {
		if checkout, ok := strings.CutPrefix(parameter, wire.CheckoutParameter); ok {
			err = errors.Join(err, mount("checkout", checkout, "9p", share+"loose"))
		}
	}
	// A unit that has failed is for the tests to find.
	_ = exec.Command("systemctl", "is-system-running", "--wait").Run()
	if out, failure := exec.Command("udevadm", "wait", "--settle", "--timeout=600", wire.NVMeDisk, wire.MultipathDisk, wire.VirtioDisk).CombinedOutput(); failure != nil {
		err = errors.Join(err, fmt.Errorf("wait for the disks: %w: %s", failure, out))
	}
	return err
}

func serve() error {
	if err := prepare(); err != nil {
		return err
	}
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
