//go:build root

package jail_test

import (
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/command"
	"berth.io/berth/internal/host/jail"
	"berth.io/berth/internal/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m) }

func TestAProgramSeesOnlyWhatItIsGiven(t *testing.T) {
	given, hidden := t.TempDir(), t.TempDir()
	testbed.Check(t, os.WriteFile(filepath.Join(given, "file"), []byte("text"), 0o600), os.Symlink(hidden, filepath.Join(given, "link")))
	j := jail.Jail{Hostname: "cell", Binds: append(jail.System(), jail.Bind{From: given, To: "/given"}), Mount: func(root string) error {
		return unix.Mkdir(filepath.Join(root, "more"), 0o700)
	}}
	var output []byte
	testbed.Check(t, j.Run(func() (err error) {
		output, err = command.Run(t.Context(), "sh", "-ec", `cat /given/file; uname -n; test -d /more; test ! -e /given/link; test ! -e /proc; test ! -e /etc/shadow; ! touch /given/new`)
		return err
	}))
	testbed.WantEqual(t, "its output", string(output), "textcell\n")
	testbed.AssertNoLeaks(t, given)
}
