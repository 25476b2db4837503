package logs_test

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"berth.io/berth/kubelet/internal/logs"
)

// runtime writes a log as a container runtime does: to the file it has open, whatever its name is by now.
type runtime struct {
	t    *testing.T
	path string
	file *os.File
}

func newRuntime(t *testing.T) *runtime {
	r := &runtime{t: t, path: t.TempDir() + "/app/0.log"}
	t.Cleanup(func() { r.file.Close() })
	return r
}

func (r *runtime) reopen(context.Context) (err error) {
	r.file.Close()
	if err := os.MkdirAll(filepath.Dir(r.path), 0o700); err != nil {
		return err
	}
	r.file, err = os.OpenFile(r.path, os.O_CREATE|os.O_APPEND|os.O_WRONLY, 0o600)
	return err
}

func (r *runtime) raw(text string) {
	if r.file == nil {
		must(r.t, r.reopen(r.t.Context()))
	}
	_, err := r.file.WriteString(text)
	must(r.t, err)
}

func at(second int) time.Time { return time.Date(2026, 1, 2, 3, 4, second, 0, time.UTC) }

func (r *runtime) log(second int, rest string) {
	r.raw(at(second).Format(time.RFC3339Nano) + " " + rest + "\n")
}

func (r *runtime) rotate(keep int) { must(r.t, logs.Rotate(r.t.Context(), r.path, 1, keep, r.reopen)) }

func (r *runtime) expect(opts logs.Options, want string) {
	r.t.Helper()
	var out strings.Builder
	if err := logs.Read(r.t.Context(), r.path, opts, nil, &out, &out); err != nil || out.String() != want {
		r.t.Errorf("got %q, %v; want %q", &out, err, want)
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestOptionsCountWholeLinesAcrossRotations(t *testing.T) {
	r := newRuntime(t)
	r.log(1, "stdout F one")
	r.log(2, "stdout P tw")
	r.rotate(5)
	r.log(3, "stdout F o")
	r.raw("\x00\x00 not a record\n")
	r.log(4, "stderr F ")
	r.rotate(5)
	r.log(5, "stdout P prompt> ")
	r.raw("2026-01-02T03:04:06Z stdout F half writ")

	r.expect(logs.Options{}, "one\ntwo\n\nprompt> ")
	for n, want := range []string{"", "prompt> ", "\nprompt> ", "two\n\nprompt> ", "one\ntwo\n\nprompt> ", "one\ntwo\n\nprompt> "} {
		r.expect(logs.Options{TailLines: new(int64(n))}, want)
	}
	r.expect(logs.Options{Since: at(2)}, "two\n\nprompt> ")
	r.expect(logs.Options{Since: at(3)}, "\nprompt> ")
	r.expect(logs.Options{LimitBytes: new(int64(5))}, "one\nt")
	r.expect(logs.Options{Timestamps: true, Since: at(2), LimitBytes: new(int64(35))}, "2026-01-02T03:04:02.000000000Z two\n")

	var stderr strings.Builder
	if err := logs.Read(t.Context(), r.path, logs.Options{}, nil, nil, &stderr); err != nil || stderr.String() != "\n" {
		t.Errorf("stderr alone: got %q, %v", &stderr, err)
	}
}

func TestFollowWaitsForTheLogAndMissesNothingAcrossRotations(t *testing.T) {
	r, done := newRuntime(t), make(chan struct{})
	from, to := io.Pipe()
	go func() { to.CloseWithError(logs.Read(t.Context(), r.path, logs.Options{Follow: true}, done, to, nil)) }()
	lines, long := bufio.NewReader(from), strings.Repeat("x", 5000)
	for round := range 50 {
		for i := range 3 {
			r.log(1, fmt.Sprint("stdout F ", long, round, i))
			r.rotate(3)
		}
		for i := range 3 {
			if got, err := lines.ReadString('\n'); got != fmt.Sprint(long, round, i)+"\n" {
				t.Fatalf("round %d, line %d: got %q, %v", round, i, strings.TrimLeft(got, "x"), err)
			}
		}
	}
	r.log(2, "stdout F last")
	close(done)
	if rest, err := io.ReadAll(lines); string(rest) != "last\n" || err != nil {
		t.Errorf("got %q, %v", rest, err)
	}
}

func TestRotationKeepsTheNewestFilesAndRemoveTakesThemAll(t *testing.T) {
	r := newRuntime(t)
	for i := range 12 {
		r.log(1, fmt.Sprint("stdout F ", i))
		r.rotate(3)
	}
	r.rotate(3) // An empty file is not rotated.
	r.expect(logs.Options{}, "9\n10\n11\n")
	must(t, logs.Remove(r.path))
	if err := logs.Read(t.Context(), r.path, logs.Options{}, nil, nil, nil); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("got %v", err)
	}
}

func TestFailedOrInterruptedRotationLosesNothing(t *testing.T) {
	r, down := newRuntime(t), errors.New("the runtime is down")
	r.log(1, "stdout F one")
	if err := logs.Rotate(t.Context(), r.path, 1, 0, func(context.Context) error { return down }); !errors.Is(err, down) {
		t.Fatalf("got %v", err)
	}
	must(t, os.Rename(r.path, r.path+".1"))
	r.log(2, "stdout F two")
	r.rotate(1)
	r.log(3, "stdout F three")
	r.expect(logs.Options{}, "one\ntwo\nthree\n")
	_, err := os.Stat(r.path)
	must(t, err)
}

// Whatever comes before it, a record gives back its text exactly, and is the tail.
func FuzzRecord(f *testing.F) {
	f.Add("2026-01-02T03:04:05Z stdout P:x y\n2026-01-02T03:04:05Z stdout F", " a  b\r")
	f.Add("2026-01-02T03:04:05.5+01:00 stderr F \n\x00\n  \n", "")
	f.Fuzz(func(t *testing.T, noise, text string) {
		r, text := newRuntime(t), strings.ReplaceAll(text, "\n", "")
		r.raw(noise + "\n")
		r.log(1, "stdout F ")
		r.log(2, "stdout P "+text)
		r.log(2, "stdout F "+text)
		r.expect(logs.Options{TailLines: new(int64(1))}, text+text+"\n")
	})
}

func TestLogsThatOutgrewTheirSizeLeaveSpaceForFewer(t *testing.T) {
	r := newRuntime(t)
	for i := range 3 {
		r.log(1, "stdout F "+strings.Repeat(fmt.Sprint(i), 3<<20))
		r.rotate(4)
	}
	if files, _ := filepath.Glob(r.path + ".*"); len(files) != 1 || files[0] != r.path+".3" {
		t.Errorf("the rotated files are %q", files)
	}
}

func TestAFollowerThatFellBehindIsToldSo(t *testing.T) {
	r, done := newRuntime(t), make(chan struct{})
	r.log(1, "stdout F first")
	var stdout, stderr strings.Builder
	must(t, logs.Read(t.Context(), r.path, logs.Options{Follow: true, Idle: func() error {
		select {
		case <-done:
			return nil
		default:
		}
		for _, line := range []string{"lost", "kept", "last"} {
			r.rotate(1)
			r.log(1, "stdout F "+line)
		}
		close(done)
		return nil
	}}, done, &stdout, &stderr))
	if stdout.String() != "first\nkept\nlast\n" || strings.Count(stderr.String(), "lines are missing") != 1 {
		t.Errorf("got %q and %q", stdout.String(), stderr.String())
	}
}

func TestWatchSeesWritesInDirectoriesMadeLater(t *testing.T) {
	root, sizes := t.TempDir(), make(chan int64)
	ctx, cancel := context.WithCancel(t.Context())
	go func() {
		defer close(sizes)
		logs.Watch(ctx, root, logs.Rule{Pattern: "a/*/*.log", Look: func(path string) {
			if info, err := os.Stat(filepath.Join(root, path)); err == nil {
				sizes <- info.Size()
			}
		}})
	}()
	must(t, os.MkdirAll(filepath.Join(root, "a", "b"), 0o700))
	for size := range int64(4) {
		must(t, os.WriteFile(filepath.Join(root, "a", "b", "0.log"), make([]byte, size), 0o600))
		for <-sizes != size {
			continue
		}
	}
	cancel()
	for range sizes {
		continue
	}
}
