package lvm2

import (
	"maps"
	"slices"
	"testing"

	"berth.io/berth/internal/host/blockdev"
)

// moving is a thin pool whose data is a quarter of the way from one disk to another.
const moving = `{"report": [{
	"vg": [{"vg_name":"g", "vg_uuid":"G", "vg_extent_size":"100"}],
	"pv": [{"pv_name":"/dev/a", "pv_major":"254", "pv_minor":"0", "pv_uuid":"A", "pv_size":"1000"},
		{"pv_name":"/dev/b", "pv_major":"8", "pv_minor":"0", "pv_uuid":"B", "pv_size":"1000"}],
	"lv": [{"lv_name":"pool", "lv_uuid":"P", "lv_size":"400", "lv_metadata_size":"100"},
		{"lv_name":"[pool_tdata]", "lv_uuid":"D", "lv_parent":"pool"}, {"lv_name":"[pool_tmeta]", "lv_uuid":"M", "lv_parent":"pool"},
		{"lv_name":"v", "lv_uuid":"V", "lv_size":"900", "pool_lv":"pool"},
		{"lv_name":"[pvmove0]", "lv_uuid":"X", "lv_size":"400", "move_pv":"/dev/a", "copy_percent":"25.00"}],
	"pvseg": [{"pv_uuid":"A", "lv_uuid":"X", "pvseg_size":"4"}, {"pv_uuid":"B", "lv_uuid":"X", "pvseg_size":"4"}, {"pv_uuid":"B", "lv_uuid":"M", "pvseg_size":"1"}],
	"seg": [{"lv_uuid":"D", "seg_pe_ranges":"pvmove0:0-3"}, {"lv_uuid":"X", "seg_pe_ranges":"/dev/a:0-3 /dev/b:0-3"}]
}]}`

var given = map[blockdev.Number]Disk{{Major: 254}: {Path: "/dev/dm-0"}, {Major: 8}: {Path: "/dev/sda"}}

func TestExtentsThatAreMovingCountWhereTheyGo(t *testing.T) {
	groups, err := parseReport([]byte(moving), given)
	check(t, err)
	g := groups[0]
	if len(g.Volumes) != 2 || g.Move != (Move{"/dev/dm-0", 300}) || !g.Volumes["pool"].Moving || !maps.Equal(g.Extents(g.Volumes["v"]), map[string]int64{"B": 500}) {
		t.Errorf("the group is %+v", g)
	}
}

func FuzzReport(f *testing.F) {
	f.Add(moving)
	f.Add(`{"report": [{"vg": [], "pv": [{"pv_name": "/dev/a"}]}]}`)
	f.Fuzz(func(t *testing.T, text string) {
		groups, _ := parseReport([]byte(text), given)
		for _, g := range groups {
			if g.Name == "" || g.ExtentBytes <= 0 || g.Move.LeftBytes < -1024 || slices.ContainsFunc(g.Disks, func(d Disk) bool { return d.Path == "" && !d.Missing || d.FreeBytes < 0 }) {
				t.Errorf("accepted %+v", g)
			}
		}
	})
}

func FuzzFill(f *testing.F) {
	f.Add("1 214/2048 512/512 - out_of_data_space discard_passdown queue_if_no_space - 512")
	f.Add("Fail")
	f.Fuzz(func(t *testing.T, status string) {
		if fill, _ := parseFill(status); min(fill.Data, fill.Metadata) < 0 || max(fill.Data, fill.Metadata) > 100 {
			t.Errorf("%q gave %+v", status, fill)
		}
	})
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
