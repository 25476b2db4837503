package lvm

import (
	"regexp"
	"strings"
	"testing"

	"berth.io/berth/internal/storage/ledger"
)

func FuzzAnyTextSurvivesAsATag(f *testing.F) {
	f.Add("--yes, @é#41 %41 /x", int64(7))
	f.Add(strings.Repeat("a-", 100)+"_tmeta", int64(-1))
	safe := regexp.MustCompile(`^[a-zA-Z0-9._=#-]+$`)
	f.Fuzz(func(t *testing.T, text string, number int64) {
		_, _ = readTags([]string{text, tagPrefix + text, tagPrefix + "claim=" + text}) // It must not panic.
		want := ledger.Volume{Description: ledger.Description{Name: text, ClaimName: text, SnapshotAt: number, Encrypted: number%2 == 0}}
		tags := volumeTags(want)
		if got, err := readTags(append(tags, "theirs")); err != nil || got != want || !safe.MatchString("a"+strings.Join(tags, "")) {
			t.Errorf("%+v came back from %q as %+v, %v", want, tags, got, err)
		}
		// device-mapper doubles each hyphen, adds a layer's suffix, and takes 127 bytes.
		name := newGroupName(text) + "-" + uniqueName(text, 40) + scratchSuffix
		if len(name)+strings.Count(name, "-") > 127 || !safe.MatchString(name) {
			t.Errorf("%q gives the device %q", text, name)
		}
	})
}
