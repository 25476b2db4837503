package node_test

import (
	"crypto/sha256"
	"fmt"
	"os"
	"strings"
	"testing"

	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
)

func TestExecDeliversEveryByteOrFails(t *testing.T) {
	b := berthnode.New(t).Start()
	b.Apply(pod("p", only(idle)))
	var lines strings.Builder
	for i := range 1 << 20 {
		fmt.Fprintln(&lines, i)
	}
	input := lines.String()
	digest := func(text string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(text))) }
	run := func(stdin, script string) berthnode.Result {
		return b.Run(stdin, "exec", "-i", "p", "--", "sh", "-c", script)
	}

	for _, closed := range []string{">/dev/null", "2>/dev/null", ">&- 2>&-"} {
		fails(t, run(input, "exec "+closed+"; cat >/tmp/f"), 0)
		contains(t, b.Shell("p", "sha256sum /tmp/f"), digest(input))
	}
	equal(t, "what came back", digest(run(input, "cat").Stdout), digest(input))
	equal(t, "the output beside unread input", digest(run(input, "cat /tmp/f").Stdout), digest(input))
	equal(t, "the end of a command that read nothing", run(strings.Repeat(input, 8), "sleep 1; exit 3"), berthnode.Result{Status: 3})
	fails(t, b.Run("", "exec", "p", "--", "/missing"), 1, "/missing")

	full, err := os.OpenFile("/dev/full", os.O_WRONLY, 0)
	check(t, err)
	defer full.Close()
	unwritable := b.Command("exec", "p", "--", "echo", "rows")
	if unwritable.Stdout = full; unwritable.Run() == nil {
		t.Error("exec succeeded, though its output could not be written")
	}
	directory, err := os.Open(t.TempDir())
	check(t, err)
	defer directory.Close()
	unreadable := b.Command("exec", "-i", "p", "--", "sh", "-c", "cat; touch /tmp/committed")
	if unreadable.Stdin = directory; unreadable.Run() == nil {
		t.Error("exec succeeded, though its input could not be read")
	}

	cut := b.Command("exec", "-i", "p", "--", "sh", "-c", "touch /tmp/reading; read -r begun; touch /tmp/committed", "cut-short")
	_, err = cut.StdinPipe()
	check(t, err)
	check(t, cut.Start())
	b.Shell("p", "until test -e /tmp/reading; do sleep 0.1; done")
	b.Kill()
	if cut.Wait() == nil {
		t.Error("exec succeeded, though the node died before the command had ended")
	}
	b.Start()
	testbed.Eventually(t, func() error {
		if left := processes(t, "cut-short"); len(left) > 0 {
			return fmt.Errorf("the command still runs as %v", left)
		}
		return nil
	})
	eventuallyPrints(t, b, []string{"exec", "p", "--", "sh", "-c", "test -e /tmp/committed || echo uncommitted"}, "uncommitted")
}
