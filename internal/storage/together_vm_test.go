//go:build vm

package storage_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/testbed"
)

// posingAs shows another release of the kernel, in the test's own mount namespace.
func posingAs(t *testing.T, release string) {
	const shown = "/proc/sys/kernel/osrelease"
	file := filepath.Join(t.TempDir(), "osrelease")
	check(t, os.WriteFile(file, []byte(release), 0o600))
	check(t, unix.Mount(file, shown, "", unix.MS_BIND, ""))
	t.Cleanup(func() { check(t, unix.Unmount(shown, 0)) })
}

func TestThinAndThickLVMVolumesAreSnapshottedAtOneMoment(t *testing.T) {
	for release, shared := range map[string]int{"6.8.0": 2, "6.1.0-40-amd64": 0} {
		t.Run(release, func(t *testing.T) {
			posingAs(t, release)
			thick, thin := lvmPool("", lvmDisks(t, 200)...), lvmDisks(t, 400)
			thick.Name = "thick"
			n := newNode(t, lvmPool("thin: {}", thin...), thick)
			n.snapshotsTogetherWhileWritten(1,
				placement.Demand{Name: "a", Pool: "p", FSType: placement.Ext4, Bytes: 32 * units.Mi},
				placement.Demand{Name: "b", Pool: thick.Name, FSType: placement.Ext4, Bytes: 32 * units.Mi},
				placement.Demand{Name: "c", Pool: "p", FSType: placement.Ext4, Bytes: 32 * units.Mi})
			must(n.Volumes.SnapshotTogether(t.Context(), groupOf("alone", "a"), nil, nil))
			origins := testbed.Command(t, "lvm", "lvs", "--devices", thin[0].Path, "--noheadings", "--options", "origin")
			testbed.WantEqual(t, "the snapshots that share blocks", len(strings.Fields(origins)), shared+1)
		})
	}
}

func TestAKilledGroupOfThinLVMVolumesLeavesNothingFrozen(t *testing.T) {
	n := newNode(t, lvmPool("thin: {}", lvmDisks(t, 400)...))
	must(n.Volumes.Create(t.Context(), demand("a")))
	must(n.Volumes.Create(t.Context(), demand("b")))
	relay := startRelay(t, []string{n.mount("a"), n.mount("b")})
	defer relay.stop()
	n.crash(failpoint.CreateLabelled, "group", "a", "b")
	n.open()
	relay.awaitRound(t)
	testbed.WantEqual(t, "the volumes", n.View().VolumeNames(), []string{"a", "b"})
}
