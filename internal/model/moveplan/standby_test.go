package moveplan_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model/moveplan"
	"berth.io/berth/internal/model/nodecapacity"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/testbed"
)

// guarded makes claims of 8 GiB that ask for standbys, each of which takes 9.
func (c cluster) guarded(names ...string) {
	for _, name := range names {
		c.claim(name, 8)
		c.Volumes[name].Spec.Standby = &v1alpha1.VolumeStandby{IntervalSeconds: 60}
	}
}

func (c cluster) place(want map[string]string) {
	c.t.Helper()
	ids := 0
	newID := func() string { ids++; return fmt.Sprint(len(c.Pods), "-", ids) }
	c.PlaceStandbys(newID)
	for name, node := range want {
		if s := c.Volumes[name].Spec.Standby; s.Node != node || (s.ID == "") != (node == "") {
			c.t.Errorf("the standby of %s is %+v, want it on %q", name, s, node)
		}
	}
	testbed.WantEqual(c.t, "what a second placing changes", len(c.PlaceStandbys(newID)), 0)
}

// report has a node say that it keeps a standby, which shows that second unless it is zero.
func (c cluster) report(node, volume string, second int64) *v1alpha1.StandbyStatus {
	status, s := &c.Storages[node].Status, v1alpha1.StandbyStatus{ID: node + volume, Volume: volume, Pool: "fast", JournalPool: "fast", SizeBytes: 8 * units.Gi, Records: 2}
	if second != 0 {
		s.Moment = &metav1.MicroTime{Time: time.Unix(second, 0)}
	}
	status.Standbys = append(status.Standbys, s)
	return &status.Standbys[len(status.Standbys)-1]
}

func TestAPodsStandbysGoToOneNodeThatHoldsThemAndTheirJournals(t *testing.T) {
	c := newCluster(t, 90, 17, 18, 0)
	c.guarded("data", "wal", "x", "y")
	c.pod("db", "a", "", "data", "wal")
	c.place(map[string]string{"data": "c", "wal": "c", "x": "b", "y": ""})
	data, wal, x, y := c.Volumes["data"].Spec.Standby, c.Volumes["wal"].Spec.Standby, c.Volumes["x"].Spec.Standby, c.Volumes["y"].Spec.Standby
	if data.Set != wal.Set || data.Set == x.Set || data.ID == wal.ID || !strings.Contains(y.Problem, "missing") {
		t.Errorf("the standbys are %+v, %+v, %+v and %+v", data, wal, x, y)
	}
	c.claim("plain", 10)
	_, err := c.Plan(&v1alpha1.VolumeMove{Spec: v1alpha1.VolumeMoveSpec{Volume: "plain"}})
	testbed.WantError(t, err, "missing")
}

func TestAStandbyPrefersANodeThatItsPodCanRunOnAndJoinsThoseOfItsPod(t *testing.T) {
	c := newCluster(t, 0, 90, 30, 95)
	c.Nodes["d"].Spec.Unschedulable = true
	c.guarded("data", "wal")
	c.pod("db", "a", "nodeSelector: {host: c}", "data")
	c.place(map[string]string{"data": "c", "wal": "b"})
	id := c.Volumes["data"].Spec.Standby.ID
	c.pod("both", "a", "", "data", "wal")
	c.place(map[string]string{"data": "c", "wal": "c"})
	if data := c.Volumes["data"].Spec.Standby; data.ID != id || data.Set != c.Volumes["wal"].Spec.Standby.Set {
		t.Errorf("the standby is %+v", data)
	}
}

func TestAStandbyThatANodeReportsIsTakenUpAndAWholeDiskNeedsAPoolForItsJournal(t *testing.T) {
	c := newCluster(t, 0, 90, 0)
	c.guarded("data", "disk")
	c.report("c", "data", 100)
	c.Volumes["disk"].Spec.Pool = "disks"
	c.Storages["b"].Status.Pools = []v1alpha1.PoolRoom{{
		Name: "disks", Kind: string(placement.Whole), Via: []v1alpha1.Door{v1alpha1.DoorCSI}, Disks: []v1alpha1.FreeDisk{{ID: "d", Bytes: 8 * units.Gi}},
	}}
	c.place(map[string]string{"data": "c", "disk": ""})
	testbed.WantEqual(t, "the ID", c.Volumes["data"].Spec.Standby.ID, "cdata")
	if problem := c.Volumes["disk"].Spec.Standby.Problem; !strings.Contains(problem, "no file or lvm pool for the journal") {
		t.Errorf("the problem is %q", problem)
	}
	c.addPool("b", "fast", 2)
	c.place(map[string]string{"disk": "b"})
	if s := c.Volumes["disk"].Spec.Standby; s.Pool != "disks" || s.JournalPool != "fast" || s.Problem != "" {
		t.Errorf("the standby is %+v", s)
	}
}

func TestAMovePrefersItsStandbysNodeAndNeedsNoRoomThere(t *testing.T) {
	c := newCluster(t, 0, 90, 0)
	c.guarded("data")
	c.report("c", "data", 100)
	c.want(moveOf("", ""), "data c/fast")
}

func TestAPromotionNeedsADeadNodeAndSaysWhatItLoses(t *testing.T) {
	c := newCluster(t, 0, 0, 0)
	c.guarded("data", "wal", "logs")
	c.pod("db", "a", "", "data", "wal", "logs")
	move := moveOf("", "")
	move.Spec.Promote = new(v1alpha1.Promotion)
	refused := func(words string) {
		t.Helper()
		_, err := c.Plan(move)
		testbed.WantError(t, err, words)
	}
	refused("is not dead")
	nodecapacity.SetReady(&c.Storages["a"].Status, metav1.ConditionUnknown, "Silent", "")
	refused("may only be cut off")
	c.Nodes["a"].Spec.Taints = []corev1.Taint{{Key: corev1.TaintNodeOutOfService, Effect: corev1.TaintEffectNoExecute}}
	refused("has no standby")
	c.report("c", "data", 0)
	refused("first refresh has not ended")
	c.Storages["c"].Status.Standbys = nil
	c.report("c", "data", 900)
	c.report("b", "data", 100)
	c.report("b", "wal", 160).Damaged = true
	move.Status = c.want(move, "data b/fast", "wal b/fast")
	said := strings.Join(append(moveplan.Losses(move.Status, time.Unix(220, 0)), move.Status.Notes...), "\n")
	for _, words := range []string{"shop/data after 1970-01-01T00:01:40Z (2m0s ago) is lost", "different moments", "shop/logs has no complete standby", "shop/wal is damaged"} {
		if !strings.Contains(said, words) {
			t.Errorf("%q is not in:\n%s", words, said)
		}
	}
	testbed.Check(t, c.RecheckPromotion(move))
	c.Nodes["a"].Spec.Taints = nil
	testbed.WantError(t, c.RecheckPromotion(move), "may only be cut off")
}
