package standalone

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/model/snapshot"
	"berth.io/berth/internal/standalone/routes"
	"berth.io/berth/internal/standalone/store"
	"berth.io/berth/internal/testbed"
)

func labelledClaims(names ...string) (text string) {
	for _, name := range names {
		text += claimText(name + ", labels: {app: db}")
	}
	return text
}

func groupText(name, app string) string {
	return document(snapshot.GroupAPIVersion, "VolumeGroupSnapshot", name, "spec: {source: {selector: {matchLabels: {app: "+app+"}}}}")
}

// momentOf expects the group g to be ready, and returns the time of all its snapshots.
func momentOf(t *testing.T, n *Node) time.Time {
	t.Helper()
	group, _ := store.Get[*snapshot.VolumeGroupSnapshot](n.store.Snapshot(), "default", "g")
	if !group.Status.ReadyToUse {
		t.Fatalf("the status of the group is %+v", group.Status)
	}
	for _, member := range fellows(group, n.store.Snapshot()) {
		if v, err := n.agent.Volumes.Get(snapshotName(member)); err != nil || !v.SnapshotTime.Equal(group.Status.CreationTime.Time) {
			t.Errorf("a group of %v has %+v: %v", group.Status.CreationTime, v, err)
		}
	}
	return group.Status.CreationTime.Time
}

func TestAGroupIsTakenOnceAndErasedAsAWhole(t *testing.T) {
	n, _ := withSource(t)
	check(t, applyText(t, n, groupText("g", "db")+labelledClaims("data", "wal")))
	moment := momentOf(t, n)
	check(t, applyText(t, n, groupText("g", "db")+labelledClaims("later")+claimText("restored", strings.Replace(restoreOfS, "name: s", "name: g-wal", 1))))
	testbed.WantEqual(t, "the group's time", momentOf(t, n), moment)
	wantVolumes(t, n, "data", "db", "g-data", "g-wal", "later", "restored", "wal")

	wantError(t, applyText(t, n, groupText("g", "web")), "taken once")
	wantError(t, applyText(t, n, groupText("none", "web")), "spec.source.selector", "selects no claim")
	wantError(t, applyText(t, n, groupText("h", "db")+snapshotText("h-wal", "db")), "h-wal, which exists")
	wantError(t, applyText(t, n, snapshotText("g-wal", "wal")), "belongs to VolumeGroupSnapshot g")
	wantError(t, eraseKeys(t, n, keyOf("VolumeSnapshot", "g-wal")), "berth delete volumegroupsnapshot g")
	_, err := n.Delete(t.Context(), routes.Deletion{Keys: []manifest.Key{keyOf("VolumeGroupSnapshot", "g")}})
	check(t, err)
	momentOf(t, n)
	check(t, eraseKeys(t, n, keyOf("VolumeGroupSnapshot", "g")))
	wantVolumes(t, n, "data", "db", "later", "restored", "wal")
}

func TestAFailedGroupLeavesNothingUntilItIsAppliedAgain(t *testing.T) {
	n, _ := withSource(t)
	check(t, applyText(t, n, labelledClaims("data", "wal")))
	var source string
	for _, v := range n.agent.View().Records() {
		if v.ClaimName == "wal" {
			source = v.Name
		}
	}
	// Its source's file is away, so one of the copies fails.
	image, err := filepath.Glob(filepath.Join(n.Root, "*", source+".img"))
	if len(image) == 0 {
		image, err = filepath.Glob(filepath.Join(n.Root, "*", "*", source+".img"))
	}
	check(t, err)
	check(t, os.Rename(image[0], image[0]+".away"))
	wantError(t, applyText(t, n, groupText("g", "db")+podText("upgraded")), "g-data was not made", "g-wal was not made", "its group is applied again")
	check(t, os.Rename(image[0]+".away", image[0]))
	wantStored(t, n, keyOf("Pod", "upgraded"), false)
	wantVolumes(t, n, "data", "db", "wal")
	set, err := manifest.Parse("group.yaml", []byte(groupText("g", "db")))
	check(t, err)
	wantError(t, failedCopy(set, n.store.Snapshot()), "was not made")

	check(t, applyText(t, n, groupText("g", "db")))
	momentOf(t, n)
}

func TestAfterALostStoreAGroupReturnsOnlyAsItWas(t *testing.T) {
	n, stop := withSource(t)
	check(t, applyText(t, n, labelledClaims("data", "wal")+groupText("g", "db")+groupText("h", "db")))
	moment := momentOf(t, n)
	stop()
	check(t, os.Remove(filepath.Join(n.Root, storeFile)))
	n, _ = runNode(t, n.Root)
	check(t, applyText(t, n, immediateClass+labelledClaims("data", "wal")+groupText("g", "db")))
	testbed.WantEqual(t, "the group's time", momentOf(t, n), moment)
	wantError(t, applyText(t, n, labelledClaims("later")+groupText("h", "db")), "would not all be of one moment")
	wantVolumes(t, n, "data", "db", "g-data", "g-wal", "h-data", "h-wal", "later", "wal")
}

func TestAPolicyTakesAndErasesSnapshotsAcrossARestart(t *testing.T) {
	n, stop := withSource(t)
	policy := func(fields string) string {
		return document("berth.io/v1alpha1", "SnapshotPolicy", "p", "spec: {claims: {selector: {matchLabels: {app: db}}}, keep: {last: 2}, "+fields+"}")
	}
	for fields, problem := range map[string]string{"schedule: often": "spec.schedule", "schedule: '@daily', timeZone: Mars": "spec.timeZone"} {
		_, err := manifest.Parse("policy.yaml", []byte(policy(fields)))
		wantError(t, err, problem)
	}
	check(t, applyText(t, n, labelledClaims("data")+snapshotText("mine", "data")+policy("schedule: '@every 1s'")))
	seen := map[string]bool{}
	awaitRuns := func(runs int) {
		testbed.Eventually(t, func() error {
			for _, s := range store.List[*snapshot.VolumeSnapshot](n.store.Snapshot()) {
				if s.Labels[v1alpha1.SnapshotPolicyLabel] == "p" && s.Status.ReadyToUse {
					seen[s.Name] = true
				}
			}
			if len(seen) < runs {
				return fmt.Errorf("the policy has made %v", seen)
			}
			return nil
		})
	}
	awaitRuns(2)
	stop()
	n, _ = runNode(t, n.Root)
	awaitRuns(4)
	check(t, applyText(t, n, policy("schedule: '@yearly'")))
	testbed.Eventually(t, func() error {
		left := 0
		for _, v := range n.agent.View().Records() {
			if strings.HasPrefix(v.ClaimName, "p-data-") && v.State == model.VolumeReady {
				left++
			}
		}
		if all := store.List[*snapshot.VolumeSnapshot](n.store.Snapshot()); left != 2 || len(all) != 3 {
			return fmt.Errorf("%d of its snapshots are left, among %d VolumeSnapshots", left, len(all))
		}
		return nil
	})
	wantStored(t, n, keyOf("VolumeSnapshot", "mine"), true)
}
