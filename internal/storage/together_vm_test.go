//go:build vm

package storage_test

import (
	"testing"

	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/testbed"
)

func TestThinAndThickLVMVolumesAreSnapshottedAtOneMoment(t *testing.T) {
	thick := lvmPool("", lvmDisks(t, 200)...)
	thick.Name = "thick"
	newNode(t, lvmPool("thin: {}", lvmDisks(t, 400)...), thick).snapshotsTogetherWhileWritten(1,
		placement.Demand{Name: "a", Pool: "p", FSType: placement.Ext4, Bytes: 32 * units.Mi},
		placement.Demand{Name: "b", Pool: thick.Name, FSType: placement.Ext4, Bytes: 32 * units.Mi},
		placement.Demand{Name: "c", Pool: "p", FSType: placement.Ext4, Bytes: 32 * units.Mi})
}

func TestAThinLVMVolumeThatAKilledGroupLeftSuspendedIsResumed(t *testing.T) {
	n := newNode(t, lvmPool("thin: {}", lvmDisks(t, 200)...))
	must(n.Volumes.Create(t.Context(), demand("a")))
	must(n.Volumes.Create(t.Context(), demand("b")))
	relay := startRelay(t, []string{n.mount("a"), n.mount("b")})
	defer relay.stop()
	n.crash(failpoint.CopySuspended, "group", "a", "b")
	n.open()
	relay.awaitRound(t)
	testbed.WantEqual(t, "the volumes", n.View().VolumeNames(), []string{"a", "b"})
}
