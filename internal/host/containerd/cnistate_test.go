package containerd

import (
	"os"
	"path/filepath"
	"testing"

	"berth.io/berth/internal/testbed"
)

func TestOnlyTheTornNetworkRecordsOfOurSandboxesAreRemoved(t *testing.T) {
	d, state := &Daemon{Config: Config{Dir: t.TempDir()}}, t.TempDir()
	for _, id := range []string{"empty", "zeros", "whole"} {
		testbed.Check(t, os.MkdirAll(filepath.Join(d.Dir, "root", criSandboxes, id), 0o700))
	}
	for name, text := range map[string]string{
		"results/net-empty-eth0": "", "flannel/empty": "", "results/net-zeros-lo": "\x00\x00", "results/net-whole-eth0": "{}", "flannel/others": "",
	} {
		testbed.Check(t, os.MkdirAll(filepath.Join(state, filepath.Dir(name)), 0o700))
		testbed.Check(t, os.WriteFile(filepath.Join(state, name), []byte(text), 0o600))
	}
	testbed.Check(t, d.removeTornRecords(state))
	left, err := filepath.Glob(state + "/*/*")
	testbed.Check(t, err)
	testbed.WantEqual(t, "what is left", left, []string{state + "/flannel/others", state + "/results/net-whole-eth0"})
}
