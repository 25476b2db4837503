package main

import (
	"fmt"
	"strings"
	"testing"
)

func TestVerifyNamesWhatABlockHolds(t *testing.T) {
	const synced = 100
	mine, other := layout{"mine", 2048}, layout{"other", 2048}
	for name, c := range map[string]struct {
		index int
		block []byte
		want  string
	}{
		"the last write":           {mine.blockOf(synced), mine.content(synced), "<nil>"},
		"the oldest write":         {mine.blockOf(synced + 1), mine.content(synced + 1 - slots), "<nil>"},
		"the write under way":      {mine.blockOf(synced + 1), mine.content(synced + 1), "<nil>"},
		"a block that is not used": {1, mine.content(0), "<nil>"},
		"a wiped block":            {mine.blockOf(synced), mine.content(0), "lost"},
		"an older write":           {mine.blockOf(synced), mine.content(synced - slots), "lost"},
		"another tenant's write":   {1, other.content(7), "write 7 of other"},
		"a filesystem's block":     {1, append(make([]byte, blockBytes-1), 1), "another's bytes"},
	} {
		if got := fmt.Sprint(mine.verify(c.index, c.block, synced)); !strings.Contains(got, c.want) {
			t.Errorf("%s: got %s, want %q", name, got, c.want)
		}
	}
	if first, last := mine.blockOf(0), mine.blockOf(slots-1); first != 0 || last != mine.blocks-1 {
		t.Errorf("the slots run from block %d to %d", first, last)
	}
}
