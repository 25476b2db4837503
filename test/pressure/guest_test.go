//go:build vm

package pressure_test

import (
	"testing"

	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/testbed/berthnode"
	"berth.io/berth/internal/testbed/guest/wire"
)

func TestAPodThatTakesTheGuestsMemoryIsEvictedBeforeTheKernelKills(t *testing.T) {
	if !wire.InGuest() {
		t.Fatal("this uses up memory, so it runs only in the guest: make test-vm-pressure")
	}
	b := berthnode.New(t).Start("--min-free-memory=400Mi")
	b.Apply(database)
	db := b.AwaitPod("db-0", podspec.Ready)
	// Each dd keeps its block, since nothing reads it.
	b.Apply(pod("leak", scratch, "while :; do dd if=/dev/zero bs=50M count=1 | sleep 9999 & sleep 1; done"))
	awaitEviction(t, b, "leak", "low on memory")
	untouched(t, b, db)
}
