package blockdev_test

import (
	"testing"

	"berth.io/berth/internal/host/blockdev"
)

func FuzzParseNumber(f *testing.F) {
	for _, seed := range []string{"8:16\n", "", ":", "-1:0", "4294967296:0"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if number, err := blockdev.ParseNumber(text); err == nil {
			if again, err := blockdev.ParseNumber(number.String()); err != nil || again != number {
				t.Errorf("%v came back as %v: %v", number, again, err)
			}
		}
	})
}
