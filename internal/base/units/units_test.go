package units

import (
	"math"
	"testing"
)

func TestBytesNeverOverstates(t *testing.T) {
	for n, want := range map[int64]string{
		0: "0", 1023: "1023", Ki: "1Ki", 96 * Gi: "96Gi", 3 * Ti / 2: "1.5Ti", Gi - 1: "1023Mi",
		1_000_204_886_016: "931Gi", -2 * Mi: "-2Mi", math.MaxInt64: "7.9Ei", math.MinInt64: "-8Ei",
	} {
		if got := Bytes(n); got != want {
			t.Errorf("Bytes(%d) = %q, want %q", n, got, want)
		}
	}
}

func TestExactGivesTheCount(t *testing.T) {
	for n, want := range map[int64]string{512: "512 bytes", 24 * Gi: "24Gi (25769803776 bytes)"} {
		if got := Exact(n); got != want {
			t.Errorf("Exact(%d) = %q, want %q", n, got, want)
		}
	}
}
