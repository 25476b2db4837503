package containerd

import (
	"os"
	"path/filepath"
	"testing"

	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/testbed"
)

func TestOnlyTheTornNetworkResultsOfOurSandboxesAreRemoved(t *testing.T) {
	d, results := &Daemon{Config: Config{Dir: t.TempDir()}}, t.TempDir()
	for _, id := range []string{"empty", "zeros", "whole"} {
		testbed.Check(t, os.MkdirAll(filepath.Join(d.Dir, "root", criSandboxes, id), 0o700))
	}
	for name, text := range map[string]string{"net-empty-eth0": "", "net-zeros-lo": "\x00\x00", "net-whole-eth0": "{}", "net-others-eth0": ""} {
		testbed.Check(t, os.WriteFile(filepath.Join(results, name), []byte(text), 0o600))
	}
	testbed.Check(t, d.removeTornResults(results))
	left, err := files.Names(results)
	testbed.Check(t, err)
	testbed.WantEqual(t, "what is left", left, []string{"net-others-eth0", "net-whole-eth0"})
}
