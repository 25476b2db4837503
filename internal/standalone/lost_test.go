package standalone

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/model"
	"berth.io/berth/internal/standalone/store"
)

func TestNamesMeanTheSameDataAfterALostStore(t *testing.T) {
	text := immediateClass + claimText("db") + snapshotText("s", "db") + claimText("r", restoreOfS)
	n, stop := runNode(t, t.TempDir())
	check(t, applyText(t, n, text))
	before := fmt.Sprint(n.agent.View().Records())
	stop()
	check(t, os.Remove(filepath.Join(n.Root, storeFile)))

	n, _ = runNode(t, n.Root)
	outcomes, err := n.Apply(t.Context(), parse(t, text))
	check(t, err)
	wantError(t, fmt.Errorf("%v", outcomes), "default/s found again as snapshot-", "default/r found again as pvc-")
	if after := fmt.Sprint(n.agent.View().Records()); after != before {
		t.Errorf("the ledger had %s, and has %s", before, after)
	}
	findings, err := Check(n.Root, n.agent.View().Records())
	if len(findings) > 0 || err != nil {
		t.Errorf("Check gives %v (%v)", findings, err)
	}
}

func TestAClaimGetsBackOnlyAVolumeThatMustBeItsOwn(t *testing.T) {
	volume := func(name, claim, copyOf string) (v model.Volume) {
		v.Name, v.ClaimNamespace, v.ClaimName, v.CopyOf, v.State = name, "default", claim, copyOf, model.VolumeReady
		return v
	}
	db, other := volume("v-db", "db", ""), volume("v-other", "other", "")
	for name, c := range map[string]struct {
		claim    string
		volumes  []model.Volume
		released bool
		want     string
	}{
		"none of its name":         {claimText("c"), []model.Volume{db}, false, "none"},
		"one of its name":          {claimText("c"), []model.Volume{volume("v", "c", "")}, false, "v"},
		"one that was retained":    {claimText("c"), []model.Volume{volume("v", "c", "")}, true, "v"},
		"two of its name":          {claimText("c"), []model.Volume{volume("v", "c", ""), volume("w", "c", "")}, false, "refused"},
		"a copy of its source":     {claimText("c", cloneOf("db")), []model.Volume{db, volume("v", "c", "v-db")}, false, "v"},
		"a copy of another":        {claimText("c", cloneOf("db")), []model.Volume{db, other, volume("v", "c", "v-other")}, false, "refused"},
		"no copy at all":           {claimText("c", cloneOf("db")), []model.Volume{db, volume("v", "c", "")}, false, "refused"},
		"a copy that was retained": {claimText("c", cloneOf("db")), []model.Volume{db, volume("v", "c", "v-db")}, true, "refused"},
	} {
		objects, got := store.NewObjects(), "none"
		if c.released {
			release(objects, "v")
		}
		if kept, err := findUnclaimed(c.volumes, objects).forClaim(one[*corev1.PersistentVolumeClaim](t, c.claim), objects, finderOf(c.volumes)); err != nil {
			got = "refused"
		} else if kept != nil {
			got = kept.Name
		}
		if got != c.want {
			t.Errorf("with %s, it gets %s, want %s", name, got, c.want)
		}
	}
}
