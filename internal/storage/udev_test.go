//go:build root

package storage_test

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/testbed"
)

func TestAnAgentInAContainerGivesTheHostItsRuleAndListsAHeldDiskUntilItIsWiped(t *testing.T) {
	disk := testbed.NewDisk(t, diskBytes)
	n := newNode(t, wholePool("p", v1alpha1.AfterUseWipe, disk))
	n.close()
	n.config.HostRoot = t.TempDir()
	dir := n.config.HostRoot + "/run/udev"
	check(t, os.MkdirAll(dir, 0o755))
	check(t, os.WriteFile(dir+"/control", nil, 0o600))
	n.open()
	n.run()
	await := func(path string, want bool) {
		t.Helper()
		testbed.Eventually(t, func() error {
			if got := files.Exists(dir, path); got != want {
				return fmt.Errorf("that %s exists is %v", path, got)
			}
			return nil
		})
	}
	await("rules.d/09-berth.rules", true)
	entry := "berth/" + files.Text("/sys/block", filepath.Base(disk.Path), "diskseq")
	n.start("pod", disk)
	await(entry, true)
	n.end("pod")
	await(entry, false)
}
