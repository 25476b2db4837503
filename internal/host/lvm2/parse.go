package lvm2

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"berth.io/berth/internal/host/blockdev"
)

// number is a size or a count, which lvm quotes, and leaves empty for none.
type number int64

func (n *number) UnmarshalText(text []byte) error {
	value, err := strconv.ParseUint(cmp.Or(string(text), "0"), 10, 62)
	*n = number(value)
	return err
}

type groupReport struct {
	VG []struct {
		Name   string `json:"vg_name"`
		UUID   string `json:"vg_uuid"`
		Tags   string `json:"vg_tags"`
		Extent number `json:"vg_extent_size"`
	}
	PV []struct {
		Name        string `json:"pv_name"`
		Major       string `json:"pv_major"`
		Minor       string `json:"pv_minor"`
		UUID        string `json:"pv_uuid"`
		Missing     string `json:"pv_missing"`
		Allocatable string `json:"pv_allocatable"`
		Size        number `json:"pv_size"`
		Free        number `json:"pv_free"`
		FirstExtent number `json:"pe_start"`
	}
	LV    []volumeRow
	PVSeg []struct {
		PV    string `json:"pv_uuid"`
		LV    string `json:"lv_uuid"`
		Start number `json:"pvseg_start"`
		Size  number `json:"pvseg_size"`
	}
	Seg []struct {
		LV     string `json:"lv_uuid"`
		Ranges string `json:"seg_pe_ranges"`
	}
}

type volumeRow struct {
	Name     string `json:"lv_name"`
	UUID     string `json:"lv_uuid"`
	Size     number `json:"lv_size"`
	Tags     string `json:"lv_tags"`
	Parent   string `json:"lv_parent"`
	Pool     string `json:"pool_lv"`
	Metadata number `json:"lv_metadata_size"`
	MoveFrom string `json:"move_pv"`
	Copied   string `json:"copy_percent"`
}

// parseReport calls each disk by the path that its number has in given. lvm's own name for it is
// whichever alias it prefers, such as /dev/mapper/mpatha for /dev/dm-0.
func parseReport(out []byte, given map[blockdev.Number]Disk) (groups []Group, err error) {
	var report struct{ Report *[]groupReport }
	if err := json.Unmarshal(out, &report); err != nil {
		return nil, fmt.Errorf("lvm printed an unreadable report: %w", err)
	}
	if report.Report == nil {
		return nil, errors.New("lvm printed no report")
	}
	for _, r := range *report.Report {
		if len(r.VG) == 0 || r.VG[0].Name == "" {
			continue // These are disks in no group.
		}
		vg := r.VG[0]
		if vg.Extent == 0 || len(r.PV) == 0 {
			return nil, fmt.Errorf("lvm reported the group %q without extents", vg.Name)
		}
		g := Group{Name: vg.Name, UUID: vg.UUID, Tags: split(vg.Tags), ExtentBytes: int64(vg.Extent), Volumes: map[string]Volume{}}
		r.readVolumes(&g, r.readDisks(&g, given))
		groups = append(groups, g)
	}
	return groups, nil
}

func split(list string) []string {
	return strings.FieldsFunc(list, func(r rune) bool { return r == ',' })
}

// readDisks returns the disks' paths, by lvm's names for them.
func (r groupReport) readDisks(g *Group, given map[blockdev.Number]Disk) map[string]string {
	byName := map[string]string{}
	for _, pv := range r.PV {
		d := Disk{UUID: pv.UUID, Missing: set(pv.Missing), Allocatable: set(pv.Allocatable), SizeBytes: int64(pv.Size), FreeBytes: int64(pv.Free)}
		if number, err := blockdev.ParseNumber(pv.Major + ":" + pv.Minor); err == nil {
			d.Path, d.SectorBytes = given[number].Path, given[number].SectorBytes
		}
		d.FirstExtent, d.Missing, byName[pv.Name] = int64(pv.FirstExtent), d.Missing || d.Path == "", d.Path
		for _, segment := range r.PVSeg {
			if segment.PV == pv.UUID && segment.LV == "" && segment.Size > 0 {
				d.Free = append(d.Free, Range{d.Path, int64(segment.Start), int64(segment.Size)})
			}
		}
		slices.SortFunc(d.Free, func(a, b Range) int { return cmp.Compare(a.First, b.First) })
		g.Disks = append(g.Disks, d)
	}
	return byName
}

// set reads a flag, which the host's lvm.conf may have turned into a digit.
func set(flag string) bool { return flag != "" && flag != "0" }

func (r groupReport) readVolumes(g *Group, paths map[string]string) {
	// owners gives, for each volume's UUID, the name of the visible one that it serves.
	owners, moves := map[string]string{}, map[string]bool{}
	for _, lv := range r.LV {
		owners[lv.UUID] = cmp.Or(strings.Trim(lv.Parent, "[]"), lv.Name)
		switch {
		case lv.MoveFrom != "":
			moves[lv.UUID] = true
			g.Move = Move{cmp.Or(paths[lv.MoveFrom], lv.MoveFrom), int64(lv.Size) - int64(float64(lv.Size)*share(lv.Copied))}
		case !strings.HasPrefix(lv.Name, "["):
			g.Volumes[lv.Name] = Volume{
				Name: lv.Name, SizeBytes: int64(lv.Size), Tags: split(lv.Tags), ThinPool: lv.Pool,
				MetadataBytes: int64(lv.Metadata), Extents: map[string]int64{},
			}
		}
	}
	for _, segment := range r.Seg {
		if v, visible := g.Volumes[owners[segment.LV]]; visible && strings.Contains(" "+strings.ReplaceAll(segment.Ranges, "[", ""), " pvmove") {
			v.Moving = true
			g.Volumes[v.Name] = v
			for uuid := range moves {
				owners[uuid] = v.Name
			}
		}
	}
	for _, segment := range r.PVSeg {
		d, _ := g.Disk(segment.PV)
		if v, visible := g.Volumes[owners[segment.LV]]; visible && segment.LV != "" && (!moves[segment.LV] || d.Path != g.Move.From) {
			v.Extents[segment.PV] += int64(segment.Size) * g.ExtentBytes
		}
	}
}

// share turns a percentage into a fraction. An inactive volume has none, which counts as 0.
func share(percent string) float64 {
	if value, err := strconv.ParseFloat(percent, 64); err == nil && value >= 0 && value <= 100 {
		return value / 100
	}
	return 0
}
