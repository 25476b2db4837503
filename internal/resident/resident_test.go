package resident

import (
	"fmt"
	"slices"
	"strings"
	"testing"
)

func TestOnlyUnchangedReadOnlyPagesOfTheProgramAreShed(t *testing.T) {
	var smaps strings.Builder
	for i, m := range []struct {
		access, file    string
		anonymous, swap int
	}{
		{"r-xp", "/bin/my berth", 0, 0}, {"r--p", "/bin/my berth", 8, 0}, {"r--p", "/bin/my berth", 0, 4},
		{"rw-p", "/bin/my berth", 0, 0}, {"r--s", "/ledger.db", 0, 0}, {"r--p", "/bin/my berth", 0, 0},
	} {
		fmt.Fprintf(&smaps, "%08x-%08x %s 00000000 fe:00 7    %s\nRss: 64 kB\nAnonymous: %d kB\nSwap: %d kB\nVmFlags: rd mr\n",
			i<<12, (i+1)<<12, m.access, m.file, m.anonymous, m.swap)
	}
	Shed() // The test goes on from pages that it has just lost.
	if got, want := pristine(smaps.String(), "/bin/my berth"), []mapping{{0, 1 << 12}, {5 << 12, 6 << 12}}; !slices.Equal(got, want) {
		t.Errorf("got %x, want %x", got, want)
	}
}
