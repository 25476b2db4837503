//go:build vm

package storage_test

import "testing"

func TestALocalVolumeCannotNameAnLVMVolumeOfBerths(t *testing.T) {
	n := newNode(t, lvmPool("thin: {}", lvmDisks(t, 72)...))
	must(n.Volumes.Create(t.Context(), rawDemand("raw", 8)))
	n.wantNoLocal(n.stageLogical("raw"))
	n.end("local")
}
