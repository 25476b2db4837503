package cluster_test

import (
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/cluster/admin"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model/placement"
)

func (s *scene) startMove(claim string, to *node, edits ...func(*v1alpha1.VolumeMoveSpec)) *v1alpha1.VolumeMove {
	spec := v1alpha1.VolumeMoveSpec{ClaimNamespace: s.name, ClaimName: claim, Node: to.name}
	for _, edit := range edits {
		edit(&spec)
	}
	return must(admin.StartMove(s.ctx, s.api, spec))
}

func (s *scene) awaitMove(move *v1alpha1.VolumeMove, phase v1alpha1.MovePhase, words ...string) (now *v1alpha1.VolumeMove) {
	s.Helper()
	s.eventually(func() (err error) {
		if now, err = s.api.Moves.Get(s.ctx, move.Name); err != nil || now.Status.Phase == phase && hasAll(now.Status.Message, words...) {
			return err
		} else if now.Status.Ended() {
			s.Fatalf("the move has ended as %+v, want %s and %q", now.Status, phase, words)
		}
		return fmt.Errorf("the move is %+v, want %s and %q", now.Status, phase, words)
	})
	return now
}

func aMoveThatCannotWorkIsRefusedBeforeAnythingIsCopied(s *scene) {
	s.filePool("64Mi", s.a, s.b)
	s.pool(s.name+"-small", fileSpec(s.name+"-small", "20Mi"), s.b, s.c)
	s.claim("data", "32Mi", marked(s.a))
	s.claim("solo", "16Mi", marked(s.a))
	s.bound("data")
	s.bound("solo")
	s.database(func(pod *corev1.PodSpec) { pod.NodeSelector = map[string]string{corev1.LabelHostname: s.a.name} }, "data")
	s.pod("bare", "solo")
	s.nodeOf("db-0")
	s.nodeOf("bare")
	move := "volume move -n " + s.name + " "
	s.wantOutput(move+"nothing", 2, "claim "+s.name+"/nothing is not found")
	s.wantOutput(move+"data --to nowhere", 2, `node "nowhere" is not found`)
	s.wantOutput(move+"data --to node-a", 2, "already")
	s.wantOutput(move+"data --pool none", 2, `has a pool "none"`)
	s.wantOutput(move+"data --to node-b", 2, "db-0 could not run there", "node selector", "nothing was changed")
	s.wantOutput(move+"data --bandwidth fast", 2, "--bandwidth")
	s.wantOutput(move+"data --cancel", 2, "is not moving")
	s.wantOutput(move+"solo --to node-b", 2, "bare has no controller", "--force")
	s.wantOutput(move+"solo --to node-c --force", 2, "there is no pool")
	s.wantOutput(move+"solo --force --dry-run", 0, s.name+"/solo 16Mi node-a node-b")
	s.wantOutput("evacuate node-a", 2, "db-0 could not run there", "bare has no controller")
	s.wantOutput("evacuate nowhere", 2, "no such node")
	if must(s.api.Nodes.Get(s.ctx, s.a.name)).Spec.Unschedulable || len(must(s.api.Moves.List(s.ctx))) > 0 {
		s.Fatal("a refusal or a dry run has changed something")
	}

	// The controller refuses what no command has checked.
	s.claim("large", "32Mi", marked(s.b))
	s.bound("large")
	s.awaitMove(s.startMove("large", s.c, func(spec *v1alpha1.VolumeMoveSpec) { spec.Pool = s.name + "-small" }), v1alpha1.MoveFailed, "12Mi", "missing")
	s.wantNoImages(s.c, "*")

	s.wantOutput(move+"solo --force", 0, "solo moved to pool "+s.name+" on node node-b")
	if must(s.api.Pods.In(s.name).Find(s.ctx, "bare")) != nil {
		s.Error("the pod has not been evicted")
	}
}

func aPodsClaimsAndSnapshotsMoveTogether(s *scene) {
	s.startSnapshots()
	s.filePool("200Mi", s.a, s.b)
	s.claim("data", "16Mi", marked(s.a))
	s.claim("wal", "16Mi", marked(s.a))
	s.claim("idle", "16Mi", marked(s.a), raw)
	s.bound("data").write("monday")
	s.bound("idle").write("idle")
	s.snapshot("nightly", "data")
	taken, _ := s.taken("nightly")
	s.database(nil, "data", "wal")
	data, wal := s.tenant("data", 0), s.tenant("wal", 0)

	s.wantOutput("volume move wal -n "+s.name, 0, s.name+"/data", "(snapshot)", "db-0 is evicted", "wal moved to pool "+s.name+" on node node-b")
	data.wantOn(s.b)
	wal.wantOn(s.b)
	if s.bound("idle").node != s.a || s.nodeOf("db-0") != s.b {
		s.Fatal("the claim of no pod has moved, or the pod has not")
	}
	s.claim("restored", "16Mi", marked(s.b), copying(placement.SnapshotGroup, "VolumeSnapshot", "nightly"))
	if s.bound("restored").wantData("monday"); s.bound("restored").object().Spec.SourceNode != "" {
		s.Error("the snapshot has stayed behind")
	}
	if now, _ := s.taken("nightly"); !now.Status.CreationTime.Equal(taken.Status.CreationTime) {
		s.Errorf("the snapshot is of %v, and was of %v", now.Status.CreationTime, taken.Status.CreationTime)
	}

	// An evacuation takes the rest too, and a snapshot whose claim is gone.
	s.snapshot("last", "restored")
	s.taken("last")
	s.check(s.api.Claims.Delete(s.ctx, must(s.api.Claims.In(s.name).Get(s.ctx, "restored"))))
	s.eventually(func() error { return s.hasVolumes(5) })
	data = s.tenant("data", data.synced)
	s.Cleanup(func() { s.uncordon(s.b) })
	s.wantOutput("evacuate node-b", 0, "node node-b is cordoned, and holds no data")
	data.wantOn(s.a)
	s.wantNoImages(s.b, "*")
	s.bound("idle").wantData("idle")
	s.wantOutput("check", 0)
	s.deleteSnapshot("nightly")
	s.deleteSnapshot("last")
}

func (s *scene) uncordon(n *node) {
	s.check(s.api.Nodes.Patch(s.ctx, must(s.api.Nodes.Get(s.ctx, n.name)), map[string]any{"spec": map[string]any{"unschedulable": nil}}))
}

func aVolumeMovesToAnotherPoolOfItsNode(s *scene) {
	s.filePool("64Mi", s.a, s.b)
	s.wholePool(s.name+"-whole", s.a)
	disk := s.plug(s.a)
	s.awaitDisk(s.a, disk, "Pooled")
	s.claim("data", "16Mi", marked(s.a))
	s.database(nil, "data")
	tenant := s.tenant("data", 0)
	s.wantOutput("volume move data --pool "+s.name+"-whole -n "+s.name, 0, "on node node-a")
	tenant.stop()
	if v := s.bound("data").object(); v.Status.Disk == "" || v.Status.Size.Cmp(*resource.NewQuantity(diskBytes, resource.BinarySI)) != 0 || v.Spec.Epoch != 1 {
		s.Errorf("the Volume is %+v", v)
	}
	s.wantNoImages(s.a, "*")

	tenant = s.tenant("data", tenant.synced)
	s.wantOutput("volume move data --to node-b --pool "+s.name+" -n "+s.name, 0, "on node node-b")
	tenant.wantOn(s.b)
	if v := s.bound("data").object(); v.Status.Disk != "" {
		s.Errorf("the Volume is %+v", v)
	}
	s.awaitDisk(s.a, disk, "Pooled")
}

// forbidEviction makes the pod db-0 ready, under a budget that allows no eviction.
func (s *scene) forbidEviction() (allow func()) {
	budgets := s.admin.PolicyV1().PodDisruptionBudgets(s.name)
	s.check(s.api.Pods.Patch(s.ctx, must(s.api.Pods.In(s.name).Get(s.ctx, "db-0")), map[string]any{"status": corev1.PodStatus{
		Phase: corev1.PodRunning, Conditions: []corev1.PodCondition{{Type: corev1.PodReady, Status: corev1.ConditionTrue}},
	}}, "status"))
	must(budgets.Create(s.ctx, &policyv1.PodDisruptionBudget{ObjectMeta: metav1.ObjectMeta{Name: "db"}, Spec: policyv1.PodDisruptionBudgetSpec{
		MinAvailable: new(intstr.FromInt32(1)), Selector: &metav1.LabelSelector{MatchLabels: map[string]string{"app": "db"}},
	}}, metav1.CreateOptions{}))
	return func() { s.check(budgets.Delete(s.ctx, "db", metav1.DeleteOptions{})) }
}

func aBudgetHoldsAMoveAndACancelLeavesTheSource(s *scene) {
	s.filePool("64Mi", s.a, s.b)
	s.claim("data", "16Mi", marked(s.a))
	s.database(nil, "data")
	tenant := s.tenant("data", 0)
	pod, allow := must(s.api.Pods.In(s.name).Get(s.ctx, "db-0")), s.forbidEviction()
	move := s.startMove("data", s.b)
	s.awaitMove(move, v1alpha1.MoveCopying, "waiting to evict", "disruption budget")
	s.awaitMove(s.startMove("data", s.b), v1alpha1.MoveFailed, "moving already", move.Name)
	s.wantOutput("volume move data --to node-c -n "+s.name, 2, "on its way elsewhere")
	if agent := must(kube.New(s.b.identity)); second(agent.Moves.UpdateStatus(s.ctx, must(s.api.Moves.Get(s.ctx, move.Name)))) == nil {
		s.Error("an agent may write a move")
	}
	s.wantOutput("volume move data --cancel -n "+s.name, 0, "is cancelled")
	if now := must(s.api.Pods.In(s.name).Get(s.ctx, "db-0")); now.UID != pod.UID {
		s.Error("the pod was evicted")
	}
	ended := s.awaitMove(move, v1alpha1.MoveFailed, "cancelled")
	ended.Status.Outcome = v1alpha1.MoveCommitted
	s.eventually(func() error {
		ended.ResourceVersion = must(s.api.Moves.Get(s.ctx, move.Name)).ResourceVersion
		if err := second(s.api.Moves.UpdateStatus(s.ctx, ended)); err == nil || !strings.Contains(err.Error(), "cannot change") {
			return fmt.Errorf("changing the outcome gives %w", err)
		}
		return nil
	})

	// An evacuation takes over a move that is under way, and can be cancelled.
	move = s.startMove("data", s.b)
	s.awaitMove(move, v1alpha1.MoveCopying, "waiting to evict")
	evacuated := make(chan int, 1)
	go func() {
		_, status := s.berth("evacuate", "node-a", "--bandwidth", "5Mi")
		evacuated <- status
	}()
	s.eventually(func() error {
		if limit := must(s.api.Moves.Get(s.ctx, move.Name)).Spec.BytesPerSecond; limit != 5<<20 {
			return fmt.Errorf("its limit is %d", limit)
		}
		return nil
	})
	s.wantOutput("evacuate node-a --cancel", 0, "is cancelled")
	if status := <-evacuated; status != 1 {
		s.Errorf("a cancelled evacuation ended with %d", status)
	}
	s.uncordon(s.a)
	s.wantOutput("evacuate node-a --cancel", 2, "no volume of node")
	tenant.wantOn(s.a)
	allow()

	// The source is sealed, and the pod's successor waits on the other node, when this one is cancelled.
	tenant = s.tenant("data", tenant.synced)
	s.dieAt(s.b, failpoint.MoveReceived)
	move = s.startMove("data", s.b)
	s.b.agent.Wait()
	s.awaitDatabase(s.b)
	s.check(s.api.Moves.Delete(s.ctx, move))
	s.awaitDatabase(s.a)
	tenant.stop()
	tenant = s.tenant("data", tenant.synced)
	s.b.start(s.T)
	tenant.wantOn(s.a)
	s.eventually(func() error {
		if slices.ContainsFunc(must(s.api.Moves.List(s.ctx)), func(m *v1alpha1.VolumeMove) bool { return m.UID == move.UID }) {
			return fmt.Errorf("%s is still there", move.Name)
		}
		return nil
	})
}

func aCopyFromAnotherNodeOutlastsCrashesAndStaysCancelled(s *scene) {
	s.filePool("100Mi", s.a, s.b)
	s.claim("data", "16Mi", marked(s.a))
	s.bound("data").write("monday")
	s.dieAt(s.b, failpoint.MoveWritten)
	s.claim("first", "32Mi", marked(s.b), copying("", "PersistentVolumeClaim", "data"))
	s.b.agent.Wait()
	s.b.start(s.T)
	s.bound("first").wantData("monday")

	s.a.stop(s.T)
	claim := s.claim("second", "16Mi", marked(s.b), copying("", "PersistentVolumeClaim", "data"))
	s.awaitEvent("second", "node node-a", "has stopped")
	s.check(s.api.Volumes.Edit(s.ctx, "pvc-"+string(claim.UID), func(v *v1alpha1.Volume) { v.Spec.Cancelled = true }))
	s.awaitEvent("second", "cancelled", "this is final")
	s.a.start(s.T)
	s.wantNoImages(s.b, "pvc-"+string(claim.UID))
}
