package fuse

import (
	"strings"
	"testing"

	"berth.io/berth/internal/testbed"
)

func TestAContainerEndsWithItsFirstProcessOrElseWithItsLast(t *testing.T) {
	// Each task is its IDs from the node's PID namespace inwards, after a minus if it is dying.
	for tasks, want := range map[string]string{
		"20 5, 30 1":          "30 1",
		"-30 1, 31 2":         "none",
		"-30 1, 30 1, 31 2":   "30 1",
		"-30 7, 31 8":         "31 8",
		"-30 7, -31 8":        "none",
		"30 7, -31 8 1":       "30 7",
		"-30 1, 31 2 1":       "none",
		"-30, 31, -32 1, -33": "31",
	} {
		var all []task
		for text := range strings.SplitSeq(tasks, ", ") {
			ids, dying := strings.CutPrefix(text, "-")
			all = append(all, task{dying: dying, ids: strings.Fields(ids)})
		}
		got := "none"
		if living := witness(all); living != nil {
			got = strings.Join(living.ids, " ")
		}
		testbed.WantEqual(t, tasks, got, want)
	}
}
