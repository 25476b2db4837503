package testbed

import (
	"context"
	"testing"
	"time"

	"berth.io/berth/internal/base/command"
)

// patience is generous because tests assert order and outcome, never speed.
const patience = 2 * time.Minute

// Eventually waits until check returns nil, and fails with its last error.
func Eventually(t testing.TB, check func() error) {
	t.Helper()
	deadline := time.Now().Add(patience)
	for pause := time.Millisecond; ; pause = min(2*pause, 200*time.Millisecond) {
		err := check()
		if err == nil {
			return
		}
		if time.Now().After(deadline) {
			t.Fatalf("after %v: %v", patience, err)
		}
		time.Sleep(pause)
	}
}

// Command runs a program that must succeed, and returns its output.
// A missing program fails the test.
func Command(t testing.TB, name string, args ...string) string {
	t.Helper()
	out, err := command.Run(context.Background(), name, args...)
	if err != nil {
		t.Fatalf("%v\n(make test-deps installs the programs that tests need)", err)
	}
	return string(out)
}
