package scheduler

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model/placement"
)

func TestACopyFitsAnyNodeAndPrefersItsSources(t *testing.T) {
	for kind, group := range map[string]string{"PersistentVolumeClaim": "", "VolumeSnapshot": placement.SnapshotGroup} {
		c := newCluster(t)
		c.addNode("a", filePool("fast", 100))
		c.addNode("b", filePool("fast", 25))
		restored := claimOf("restored", "fast", 10)
		restored.Spec.DataSource = &corev1.TypedLocalObjectReference{APIGroup: &group, Kind: kind, Name: "data"}
		c.filters(c.pod("early", restored), "a", "")

		source := volumeOf(claimOf("data", "fast", 10), "b")
		source.Spec.FSType, source.Spec.ClaimName = placement.Ext4, "data"
		if group != "" {
			source.Spec.ClaimName, source.Spec.Snapshot = "", &v1alpha1.SnapshotObject{Name: "data"}
		}
		source.Status = v1alpha1.VolumeStatus{Phase: v1alpha1.VolumeReady, Size: new(resource.MustParse("10Gi"))}
		c.Observe(source)
		needs := c.needsOf(podOf("late", restored))
		c.filters(needs, "a", "")
		if away, beside := c.score(needs, &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "a"}}, spreading), c.score(needs, &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "b"}}, spreading); away > 10 || beside < 90 {
			t.Errorf("the emptier node scores %d, and the source's %d", away, beside)
		}
		c.mustReserve(needs, "b")
		c.hasFree("b", map[string]int64{"PersistentVolumeClaim": 5, "VolumeSnapshot": 14}[kind]) // A snapshot takes only what its data does.
	}
}

func TestAClaimWhoseVolumeWasMadeElsewhereTakesNoSpaceOnItsSelectedNode(t *testing.T) {
	for _, volumeFirst := range []bool{true, false} {
		c, claim := newCluster(t), claimOf("copy", "fast", 30)
		c.addNode("a", filePool("fast", 100))
		c.addNode("b", filePool("fast", 100))
		if volumeFirst {
			c.Observe(volumeOf(claim, "b"))
		}
		c.Observe(bound(selected(claim, "a")))
		if !volumeFirst {
			c.Observe(volumeOf(claim, "b"))
		}
		c.hasFree("a", 100)
		c.hasFree("b", 70)
	}
}
