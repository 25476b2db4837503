package command_test

import (
	"context"
	"errors"
	"os/exec"
	"testing"
	"time"

	"berth.io/berth/internal/base/command"
	"berth.io/berth/internal/testbed"
)

func TestAProgramGetsItsArgumentsInputAndTheCLocale(t *testing.T) {
	call := command.Call{Input: []byte("key"), Env: []string{"EXTRA=1", "LC_ALL=de_DE"}}
	out, err := call.Run(t.Context(), "sh", "-c", `printf '%s|' "$1" "$EXTRA" "$LC_ALL"; cat`, "sh", "a $b; *")
	testbed.Check(t, err)
	testbed.WantEqual(t, "the output", string(out), "a $b; *|1|C|key")
}

func TestAFailureKeepsItsOutputStatusAndComplaint(t *testing.T) {
	out, err := command.Run(t.Context(), "sh", "-c", "echo partial; echo bad superblock >&2; exit 4")
	testbed.WantError(t, err, "sh: exit status 4: bad superblock")
	if string(out) != "partial\n" || command.ExitStatus(err) != 4 {
		t.Errorf("got %q and the status %d", out, command.ExitStatus(err))
	}
}

func TestAProgramThatDidNotEndByItselfHasNoStatus(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	for program, want := range map[string]error{"sleep": context.DeadlineExceeded, "berth-no-such-program": exec.ErrNotFound} {
		if _, err := command.Run(ctx, program, "1000"); !errors.Is(err, want) || command.ExitStatus(err) != -1 {
			t.Errorf("%s gave %v, and the status %d", program, err, command.ExitStatus(err))
		}
	}
}
