//go:build vm

package storage_test

import (
	"fmt"
	"path/filepath"
	"testing"
	"time"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/volumes"
	"berth.io/berth/internal/testbed"
)

func TestLVMAndEncryptedVolumesHaveStandbysThatShowOneMoment(t *testing.T) {
	for _, c := range []struct {
		from, to  string
		encrypted bool
	}{{"thick", "thin", false}, {"thin", "thick", true}} {
		t.Run(fmt.Sprintf("%s to %s %v", c.from, c.to, c.encrypted), func(t *testing.T) {
			ctx, id := t.Context(), standbyID("v")
			from, to := newNode(t, poolOfKind(t, c.from, "p")), newNode(t, poolOfKind(t, c.to, "q"))
			from.run()
			to.run()
			v := must(from.Volumes.Create(ctx, placement.Demand{Name: "v", Pool: "p", Bytes: 48 * units.Mi, FSType: placement.Ext4, Encrypted: c.encrypted}))
			d := model.StandbyDemand(id, v1alpha1.TransferTarget{Volume: "v", SourceBytes: v.SizeBytes, Pool: "q", FSType: v.FSType, Encrypted: v.Encrypted})
			wish := volumes.Protection{ID: id, Volume: "v", Set: "pod", Target: must(to.Volumes.Standbys.Keep(ctx, d, "q", time.Hour))}
			check(t, from.Volumes.Standbys.Protect(ctx, []volumes.Protection{wish}))
			from.stageWithKey("v")
			writer := startScribe(t, filepath.Join(from.dir, "v", "data"))
			check(t, refresh(from.Engine))
			writer.goOn(t)
			least := writer.written.Load()
			check(t, refresh(from.Engine))
			writer.stop()
			testbed.Check(t, from.unstage("v"), from.Volumes.Delete(ctx, "v"))

			to.reopenWithoutLedger()
			to.run()
			testbed.Check(t, promote(to.Engine, "v"), to.Volumes.Standbys.Erase(ctx, id))
			to.stageWithKey("v")
			wantOneMoment(t, filepath.Join(to.dir, "v", "data"), least)
			check(t, to.unstage("v"))
		})
	}
}
