package controlplane

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"berth.io/berth/internal/testbed"
)

type process struct {
	name  string
	ended chan struct{}
}

// start runs a program of bin/tools until the test ends, and shows the end of
// its log if it stopped before that.
func start(t testing.TB, name string, args ...string) *process {
	t.Helper()
	log, err := os.Create(filepath.Join(t.TempDir(), name+".log"))
	must(t, err)
	defer log.Close()
	cmd := exec.Command(testbed.Built(t, "tools/"+name), args...)
	cmd.Stdout, cmd.Stderr = log, log
	must(t, cmd.Start())
	p := &process{name: name, ended: make(chan struct{})}
	go func() {
		_ = cmd.Wait() // It only ever ends by failing, or by being killed.
		close(p.ended)
	}()
	t.Cleanup(func() {
		if !p.running() {
			text, _ := os.ReadFile(log.Name())
			t.Errorf("%s ended early, with %v:\n%s", name, cmd.ProcessState, text[max(len(text)-4096, 0):])
		}
		_ = cmd.Process.Kill()
		<-p.ended
	})
	return p
}

func (p *process) running() bool {
	select {
	case <-p.ended:
		return false
	default:
		return true
	}
}

func (p *process) mustBeRunning(t testing.TB) {
	t.Helper()
	if !p.running() {
		t.Fatalf("%s did not start", p.name)
	}
}

func write(t testing.TB, dir, name string, data []byte) string {
	t.Helper()
	path := filepath.Join(dir, name)
	must(t, os.WriteFile(path, data, 0o600))
	return path
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
