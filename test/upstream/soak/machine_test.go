package soak_test

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/node/control"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/test/upstream/controlplane"
)

const stateBytes = 192 << 20

// machine is one node: its disks, the filesystem of its state directory, and its berth.
type machine struct {
	t     testing.TB
	name  string
	dir   string
	disks []*disk

	daemon *controlplane.Process
	// berth returns a command on the machine's root.
	berth func(args ...string) *exec.Cmd
	// stopped is set while a fault keeps the daemon down, and armed while it is to die at a failpoint.
	stopped, armed bool
}

// newMachine prepares all but the daemon, in a directory under dir.
func newMachine(t testing.TB, dir, name string, disks int) *machine {
	m := &machine{t: t, name: name, dir: filepath.Join(dir, name)}
	check(t, os.MkdirAll(m.root(), 0o700))
	state := testbed.NewDisk(t, stateBytes)
	testbed.Command(t, "mkfs.ext4", "-q", "-m", "0", state.Path)
	check(t, unix.Mount(state.Path, m.root(), "ext4", 0, ""))
	t.Cleanup(func() {
		testbed.Eventually(t, func() error { return unix.Unmount(m.root(), 0) })
	})
	for i := range disks {
		m.disks = append(m.disks, newDisk(t, filepath.Join(m.dir, fmt.Sprint("image-", i)), filepath.Join(m.dir, fmt.Sprint("disk-", i))))
	}
	return m
}

func (m *machine) root() string { return filepath.Join(m.dir, "root") }

// listDisks returns the arguments that have berth list only this machine's disks.
func (m *machine) listDisks() []string {
	args := []string{"disks"}
	for _, d := range m.disks {
		args = append(args, d.link)
	}
	return args
}

// serves fails until a berth of either kind listens on the machine's root.
func (m *machine) serves() (err error) {
	for _, path := range []string{control.Socket(m.root()), control.AgentSocket(m.root())} {
		conn, refusal := socket.Dial(m.t.Context(), path)
		if err = refusal; err == nil {
			return conn.Close()
		}
	}
	return err
}

// answers fails until a lone node lists its pods.
func (m *machine) answers() error {
	_, err := output(m.berth("pods"), "")
	return err
}

// fillState leaves the state directory no free byte, and says whether it had any.
func (m *machine) fillState() bool {
	ballast, err := os.OpenFile(filepath.Join(m.root(), "ballast"), os.O_CREATE|os.O_EXCL|os.O_WRONLY, 0o600)
	if err != nil {
		return false
	}
	defer ballast.Close()
	testbed.Fill(m.t, ballast, stateBytes)
	return true
}

func (m *machine) freeState() { check(m.t, os.Remove(filepath.Join(m.root(), "ballast"))) }

// kill ends the test bed's processes of that program which have an argument or
// variable that starts with prefix, and says whether there was one.
func kill(t testing.TB, program, prefix string) (found bool) {
	processes, err := procfs.AllProcs()
	check(t, err)
	for _, p := range processes {
		argv, _ := p.CmdLine() // It may have ended.
		if len(argv) == 0 || filepath.Base(argv[0]) != program {
			continue
		}
		if variables, _ := p.Environ(); slices.ContainsFunc(append(argv, variables...), func(arg string) bool { return strings.HasPrefix(arg, prefix) }) {
			found = unix.Kill(p.PID, unix.SIGKILL) == nil || found
		}
	}
	return found
}

// output runs a command with that standard input. Its error has all that the command printed.
func output(cmd *exec.Cmd, stdin string) ([]byte, error) {
	var stderr bytes.Buffer
	cmd.Stdin, cmd.Stderr = strings.NewReader(stdin), &stderr
	out, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("%q: %w: %s%s", cmd.Args[1:], err, out, &stderr)
	}
	return out, err
}

func read(t testing.TB, path string) []byte {
	t.Helper()
	data, err := os.ReadFile(path)
	check(t, err)
	return data
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
