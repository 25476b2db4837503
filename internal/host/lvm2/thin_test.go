package lvm2

import (
	"slices"
	"strings"
	"testing"

	"berth.io/berth/internal/host/blockdev"
)

const thinDump = `<superblock uuid="" time="1" transaction="2" version="2" data_block_size="128" nr_data_blocks="0">
  <def name="7">
    <single_mapping origin_block="16777215" data_block="9" time="0"/>
  </def>
  <device dev_id="3" mapped_blocks="5" transaction="0" creation_time="0" snap_time="1">
    <range_mapping origin_begin="2" data_begin="0" length="4" time="0"/>
    <ref name="7"/>
  </device>
</superblock>
`

func TestADumpGivesTheMappedRangesInBytes(t *testing.T) {
	var got []blockdev.Span
	err := parseDump(strings.NewReader(thinDump), "3", func(span blockdev.Span) { got = append(got, span) })
	if want := []blockdev.Span{{Offset: 1<<40 - 1<<16, Length: 1 << 16}, {Offset: 2 << 16, Length: 4 << 16}}; err != nil || !slices.Equal(got, want) {
		t.Errorf("got %v, %v; want %v", got, err, want)
	}
}

func TestADumpThatMayLackARangeIsRefused(t *testing.T) {
	dumps := map[string]string{}
	for was, is := range map[string]string{
		`dev_id="3"`: `dev_id="4"`, `mapped_blocks="5"`: `mapped_blocks="6"`, `mapped_blocks`: `blocks`, `single_mapping`: `new_mapping`,
		`data_block_size="128"`: ``, `origin_begin="2"`: `begin="2"`, `length="4"`: `length="9223372036854775807"`,
	} {
		dumps[is] = strings.Replace(thinDump, was, is, 1)
	}
	for end := range len(strings.TrimSpace(thinDump)) {
		dumps["the end after "+thinDump[:end]] = thinDump[:end]
	}
	for fault, dump := range dumps {
		if parseDump(strings.NewReader(dump), "3", func(blockdev.Span) {}) == nil {
			t.Errorf("a dump with %s is accepted", fault)
		}
	}
}

func FuzzThinDump(f *testing.F) {
	f.Add(thinDump)
	f.Fuzz(func(t *testing.T, dump string) {
		_ = parseDump(strings.NewReader(dump), "3", func(span blockdev.Span) { // Most are refused.
			if span.Offset < 0 || span.Length <= 0 || span.Offset+span.Length < 0 {
				t.Errorf("got %v", span)
			}
		})
	})
}
