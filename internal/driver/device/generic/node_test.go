//go:build root

package generic_test

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/driver/device/generic"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/stubkubelet"
)

func TestMain(m *testing.M) { testbed.Main(m) }

const thing = "squat.ai/thing"

// node is a running Set and its kubelet.
type node struct {
	*stubkubelet.Kubelet
	set      *generic.Set
	t        *testing.T
	dir, log string
}

// groups is a source with one device, the thing.
func groups(format string, args ...any) generic.Source {
	return generic.Source{Devices: []string{"{name: thing, groups: [" + fmt.Sprintf(format, args...) + "]}"}}
}

func start(t *testing.T, o generic.Options) *node {
	n := &node{t: t, dir: t.TempDir(), log: filepath.Join(t.TempDir(), "log")}
	n.Kubelet = stubkubelet.Start(t, n.dir)
	log, err := os.Create(n.log)
	check(t, err)
	o.PluginDirectory, o.Log = n.dir, slog.New(slog.NewTextHandler(log, nil))
	n.set, err = generic.New(o)
	check(t, err)
	ctx, cancel := context.WithCancel(context.Background())
	ran := make(chan error)
	go func() { ran <- n.set.Run(ctx) }()
	t.Cleanup(func() { cancel(); check(t, <-ran); check(t, log.Close()) })
	return n
}

func (n *node) awaitLog(want string) {
	n.t.Helper()
	testbed.Eventually(n.t, func() error {
		if text, _ := os.ReadFile(n.log); !strings.Contains(string(text), want) {
			return fmt.Errorf("the log lacks %q:\n%s", want, text)
		}
		return nil
	})
}

// assertOffers waits for the thing's devices, each written as its host files' base names.
func (n *node) assertOffers(want ...string) {
	n.t.Helper()
	testbed.Eventually(n.t, func() error {
		var got []string
		for _, id := range n.Await(thing, len(want), 0) {
			response, err := n.Allocate(thing, id)
			if err != nil {
				return err
			}
			var names []string
			for _, d := range response.Devices {
				names = append(names, filepath.Base(d.HostPath))
			}
			got = append(got, strings.Join(names, "+"))
		}
		if slices.Sort(got); !slices.Equal(got, want) {
			return fmt.Errorf("offered %v, want %v", got, want)
		}
		return nil
	})
}

func mknod(t *testing.T, path string, kind, major, minor uint32) {
	t.Helper()
	check(t, os.MkdirAll(filepath.Dir(path), 0o700))
	check(t, unix.Mknod(path, kind|0o600, int(unix.Mkdev(major, minor))))
}

// plug makes nodes for the null device.
func plug(t *testing.T, dir string, names ...string) {
	t.Helper()
	for _, name := range names {
		mknod(t, filepath.Join(dir, name), unix.S_IFCHR, 1, 3)
	}
}

// write makes files under dir from "path=content" and "path->target".
func write(t *testing.T, dir string, entries ...string) {
	t.Helper()
	for _, entry := range entries {
		name, content, isFile := strings.Cut(entry, "=")
		if !isFile {
			name, content, _ = strings.Cut(entry, "->")
		}
		path := filepath.Join(dir, name)
		check(t, os.MkdirAll(filepath.Dir(path), 0o700))
		if isFile {
			check(t, os.WriteFile(path, []byte(content+"\n"), 0o600))
		} else {
			check(t, os.Symlink(content, path))
		}
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
