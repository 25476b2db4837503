//go:build root

package storage_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/testbed"
)

func TestIOErrorsFromWhileBerthWasStoppedCountOnceAndForTheSameAttachmentOnly(t *testing.T) {
	failed, earlier, other := testbed.NewDisk(t, diskBytes), testbed.NewDisk(t, diskBytes), testbed.NewDisk(t, diskBytes)
	earlier.FailWrite(t, earlier.Path)
	n := newNode(t, wholePool("p", v1alpha1.AfterUseKeep, failed, earlier, other))
	runOnce := func() {
		n.run()
		n.close()
		n.open()
	}
	runOnce()

	testbed.Eventually(t, func() error { // The kernel leaves errors out of a burst.
		// To the next run, the name of other has meant another disk.
		path, name := filepath.Join(n.config.Root, "storage", "kernel-log.json"), fmt.Sprintf("%q: ", filepath.Base(other.Path))
		check(t, os.WriteFile(path, []byte(strings.Replace(string(must(os.ReadFile(path))), name, name+"1", 1)), 0o600))
		other.FailWrite(t, other.Path)
		failed.FailWrite(t, failed.Path)
		if runOnce(); n.disk(failed).Failing == "" {
			return errors.New("the disk is not failing")
		}
		return nil
	})
	if first, second := n.disk(earlier).Failing, n.disk(other).Failing; first+second != "" {
		t.Errorf("errors that may be another disk's count: %q and %q", first, second)
	}
	n.recover()
	runOnce()
	if d := n.disk(failed); d.Failing != "" {
		t.Errorf("an error counted twice: %s", d.Failing)
	}
}
