package lvm2

import (
	"fmt"
	"strings"
	"testing"
)

func BenchmarkInput(b *testing.B) {
	const disks = 8
	for _, volumes := range []int{100, 1000} {
		rows := func(count int, row func(i int) string) string {
			all := make([]string, count)
			for i := range all {
				all[i] = row(i)
			}
			return strings.Join(all, ",")
		}
		report := fmt.Appendf(nil, `{"report": [{"vg": [{"vg_name":"g", "vg_uuid":"G", "vg_extent_size":"4194304"}], "pv": [%s], "lv": [%s], "pvseg": [%s], "seg": [%s]}]}`,
			rows(disks, func(i int) string {
				return fmt.Sprintf(`{"pv_name":"/dev/d%d", "pv_uuid":"P%[1]d", "pv_size":"1099511627776"}`, i)
			}),
			rows(volumes, func(i int) string {
				return fmt.Sprintf(`{"lv_name":"berth-pvc-%d", "lv_uuid":"V%[1]d", "lv_size":"4194304", "lv_tags":"berth.volume=pvc-%[1]d,berth.pool=fast,berth.fs=ext4"}`, i)
			}),
			rows(volumes, func(i int) string {
				return fmt.Sprintf(`{"pv_uuid":"P%d", "lv_uuid":"V%d", "pvseg_start":"%d", "pvseg_size":"1"}`, i%disks, i, i/disks)
			}),
			rows(volumes, func(i int) string {
				return fmt.Sprintf(`{"lv_uuid":"V%d", "seg_pe_ranges":"/dev/d%d:%d-%[3]d"}`, i, i%disks, i/disks)
			}))
		b.Run(fmt.Sprint(volumes, " volumes"), func(b *testing.B) {
			for b.Loop() {
				if groups, err := parseReport(report, nil); err != nil || len(groups[0].Volumes) != volumes {
					b.Fatal(err)
				}
			}
		})
	}
}
