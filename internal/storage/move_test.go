//go:build root

package storage_test

import (
	"cmp"
	"fmt"
	"testing"

	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/volumes"
)

func TestAVolumeMovesUnderAWriterWithEveryWrite(t *testing.T) {
	for _, r := range []route{
		localFiles, remoteFiles, {placement.File, placement.Whole, false}, {placement.Whole, placement.File, false}, {placement.Whole, placement.Whole, true},
	} {
		for _, fsType := range []string{placement.Ext4, ""} {
			t.Run(fmt.Sprint(r, " ", cmp.Or(fsType, "raw")), func(t *testing.T) {
				s := newSite(t, r, fsType)
				writer := startScribe(t, s.from.startPod("v"))
				m := s.start()
				m.await(volumes.StageCaughtUp)
				writer.goOn(t)
				m.fence()
				writer.goOn(t)
				writer.stop()
				s.from.stopPod("v")
				s.finish(m)
				s.wantIn("q", func(data string) { wantPages(t, data, writer.written.Load()) })
			})
		}
	}
}
