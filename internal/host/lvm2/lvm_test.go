package lvm2

import (
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m) }

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestAReportDescribesOnlyTheGivenDevices(t *testing.T) {
	a, b := testbed.NewDisk(t, 32*units.Mi+HeaderBytes).Path, testbed.NewDisk(t, 32*units.Mi+HeaderBytes).Path
	tool, ctx := Tool{Devices: []string{a, b}, NoDriver: true}, t.Context()
	check(t, tool.CreateGroup(ctx, "g", a, []string{"berth.pool=p"}))
	check(t, tool.AddDisk(ctx, "g", b))
	check(t, tool.Create(ctx, "g", "v", Space{Bytes: 12 * units.Mi, From: []Range{{a, 2, 2}, {b, 0, 1}}}, []string{"x=#2C", "y"}))

	tool.Devices = []string{a}
	groups, err := tool.Report(ctx)
	check(t, err)
	g := groups[0]
	here := g.Disks[slices.IndexFunc(g.Disks, func(d Disk) bool { return d.Path == a })]
	away := g.Disks[slices.IndexFunc(g.Disks, func(d Disk) bool { return d.Path == "" })]
	if here.Missing || !away.Missing || here.SizeBytes != 32*units.Mi || !slices.Equal(here.Free, []Range{{a, 0, 2}, {a, 4, 4}}) {
		t.Errorf("the disks are %+v", g.Disks)
	}
	if v := g.Volumes["v"]; !maps.Equal(v.Extents, map[string]int64{here.UUID: 8 * units.Mi, away.UUID: 4 * units.Mi}) || !slices.Equal(v.Tags, []string{"x=#2C", "y"}) {
		t.Errorf("the volume is %+v", v)
	}
}

func TestAChangeEmptiesEachDrivesCacheAndADiskLeavesOnlyOnceTheOthersHave(t *testing.T) {
	a, b := testbed.NewDisk(t, 32*units.Mi).Path, testbed.NewDisk(t, 32*units.Mi).Path
	tool, ctx := Tool{Devices: []string{a, b}, NoDriver: true}, t.Context()
	check(t, tool.CreateGroup(ctx, "g", a, nil))
	check(t, tool.AddDisk(ctx, "g", b))
	flushes := func(path string) string {
		stat, err := os.ReadFile(filepath.Join("/sys/block", filepath.Base(path), "stat"))
		check(t, err)
		return strings.Fields(string(stat))[15]
	}
	onA, onB := flushes(a), flushes(b)
	check(t, tool.Create(ctx, "g", "v", Space{Bytes: ExtentBytes, From: []Range{{Path: a}}}, nil))
	if flushes(a) == onA || flushes(b) == onB {
		t.Errorf("the disks had %s and %s flushes, and have %s and %s", onA, onB, flushes(a), flushes(b))
	}

	tool.Devices = append(tool.Devices, filepath.Join(t.TempDir(), "gone"))
	if err := tool.RemoveDisk(ctx, "g", b); err == nil || !strings.Contains(err.Error(), "durable") {
		t.Errorf("beside a disk that cannot be flushed, got %v", err)
	}
	check(t, tool.Retag(ctx, "g", "v", []string{"x"}, nil))
}

func TestADiskWithAFilesystemIsNeverOverwritten(t *testing.T) {
	disk := testbed.NewDisk(t, 32*units.Mi).Path
	testbed.Command(t, "mkfs.ext4", "-q", disk)
	if err := (Tool{Devices: []string{disk}, NoDriver: true}).CreateGroup(t.Context(), "g", disk, nil); err == nil || strings.Contains(err.Error(), "\n") {
		t.Errorf("got %q, want a refusal on one line", err)
	}
	testbed.Command(t, "e2fsck", "-fn", disk)
}

func TestTextNeverBecomesAnOptionATagOrAList(t *testing.T) {
	disk := testbed.NewDisk(t, 32*units.Mi).Path
	tool, ctx := Tool{Devices: []string{disk}, NoDriver: true}, t.Context()
	for _, text := range []string{"", "--force", "@tag", "a b", "a,b", ".."} {
		for _, err := range []error{
			tool.Remove(ctx, "g", text), tool.RemoveGroup(ctx, text), tool.Retag(ctx, "g", "v", []string{text}, nil),
			tool.AddDisk(ctx, "g", text), Tool{Devices: []string{disk, text}}.RemoveGroup(ctx, "g"),
		} {
			if err == nil || !strings.Contains(err.Error(), "does not take") {
				t.Errorf("%q gave %v", text, err)
			}
		}
	}
}

// moving is a thin pool whose data is a quarter of the way from one disk to another.
const moving = `{"report": [{
	"vg": [{"vg_name":"g", "vg_uuid":"G", "vg_extent_size":"100"}],
	"pv": [{"pv_name":"/dev/a", "pv_uuid":"A", "pv_size":"1000"}, {"pv_name":"/dev/b", "pv_uuid":"B", "pv_size":"1000"}],
	"lv": [{"lv_name":"pool", "lv_uuid":"P", "lv_size":"400", "lv_metadata_size":"100"},
		{"lv_name":"[pool_tdata]", "lv_uuid":"D", "lv_parent":"pool"}, {"lv_name":"[pool_tmeta]", "lv_uuid":"M", "lv_parent":"pool"},
		{"lv_name":"v", "lv_uuid":"V", "lv_size":"900", "pool_lv":"pool"},
		{"lv_name":"[pvmove0]", "lv_uuid":"X", "lv_size":"400", "move_pv":"/dev/a", "copy_percent":"25.00"}],
	"pvseg": [{"pv_uuid":"A", "lv_uuid":"X", "pvseg_size":"4"}, {"pv_uuid":"B", "lv_uuid":"X", "pvseg_size":"4"}, {"pv_uuid":"B", "lv_uuid":"M", "pvseg_size":"1"}],
	"seg": [{"lv_uuid":"D", "seg_pe_ranges":"pvmove0:0-3"}, {"lv_uuid":"X", "seg_pe_ranges":"/dev/a:0-3 /dev/b:0-3"}]
}]}`

func TestExtentsThatAreMovingCountWhereTheyGo(t *testing.T) {
	groups, err := parseReport([]byte(moving))
	check(t, err)
	g := groups[0]
	if len(g.Volumes) != 2 || g.Move != (Move{"/dev/a", 300}) || !g.Volumes["pool"].Moving || !maps.Equal(g.Extents(g.Volumes["v"]), map[string]int64{"B": 500}) {
		t.Errorf("the group is %+v", g)
	}
}

func FuzzReport(f *testing.F) {
	f.Add(moving)
	f.Add(`{"report": [{"vg": [], "pv": [{"pv_name": "/dev/a"}]}]}`)
	f.Fuzz(func(t *testing.T, text string) {
		groups, _ := parseReport([]byte(text))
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
