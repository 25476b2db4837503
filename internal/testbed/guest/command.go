package guest

import (
	"bytes"
	"cmp"
	"context"
	"encoding/gob"
	"errors"
	"fmt"
	"io"
	"net"
	"testing"

	"berth.io/berth/internal/testbed/guest/wire"
)

// Command is a program to run in the guest, as root.
type Command struct {
	Args []string
	// Env adds to a plain environment.
	Env   []string
	Dir   string
	Stdin string
	// Stdout and Stderr may be nil.
	Stdout, Stderr io.Writer
}

// Run runs the command to its end and returns its exit status, which is -1 after
// a signal. The error says that the guest went away, or that ctx ended, which kills the program.
func (g *Guest) Run(ctx context.Context, c Command) (int, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", fmt.Sprint("127.0.0.1:", wire.Port))
	if err != nil {
		return 0, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	err = gob.NewEncoder(conn).Encode(wire.Request{Args: c.Args, Env: c.Env, Dir: c.Dir, Stdin: c.Stdin})
	for events := gob.NewDecoder(conn); err == nil; {
		var event wire.Event
		err = errors.Join(events.Decode(&event), write(c.Stdout, event.Stdout), write(c.Stderr, event.Stderr))
		if event.Exited {
			return event.Status, err
		}
	}
	return 0, fmt.Errorf("run %q in the guest: %w", c.Args, cmp.Or(ctx.Err(), err))
}

func write(w io.Writer, data []byte) (err error) {
	if w != nil && len(data) > 0 {
		_, err = w.Write(data)
	}
	return err
}

// Output runs a program and returns its standard output. Any status but 0 is an
// error, which quotes both outputs.
func (g *Guest) Output(ctx context.Context, args ...string) (string, error) {
	var stdout, stderr bytes.Buffer
	status, err := g.Run(ctx, Command{Args: args, Stdout: &stdout, Stderr: &stderr})
	if err == nil && status != 0 {
		err = fmt.Errorf("%q exited with %d in the guest:\n%s%s", args, status, &stdout, &stderr)
	}
	return stdout.String(), err
}

// Must is Output for a program that must succeed.
func (g *Guest) Must(t testing.TB, args ...string) string {
	t.Helper()
	out, err := g.Output(t.Context(), args...)
	if err != nil {
		t.Fatal(err)
	}
	return out
}

// Start boots a guest that lasts until the test ends. A test that fails logs its console.
func Start(t testing.TB) *Guest {
	t.Helper()
	g, err := New(t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := g.Close(); err != nil || t.Failed() {
			t.Errorf("the guest's console (closing: %v):\n%s", err, g.Console())
		}
	})
	if err := g.Boot(); err != nil {
		t.Fatal(err)
	}
	return g
}
