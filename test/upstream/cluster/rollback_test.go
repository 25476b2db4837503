package cluster_test

import (
	"encoding/binary"
	"fmt"
	"os"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/model"
)

func aClaimIsRolledBackUnderItsPod(s *scene) {
	s.startSnapshots()
	s.filePool("100Mi", s.a, s.b)
	s.claim("data", "16Mi", marked(s.a))
	s.claim("solo", "16Mi", marked(s.a), raw)
	before := s.bound("data").write("monday")
	s.bound("solo").write("first")
	for name, claim := range map[string]string{"monday": "data", "first": "solo"} {
		s.snapshot(name, claim)
		s.taken(name)
	}
	s.bound("solo").write("later")
	s.database(nil, "data")
	s.pod("bare", "solo")
	s.nodeOf("bare")
	tenant, pod := s.tenant("data", 0), must(s.api.Pods.In(s.name).Get(s.ctx, "db-0"))
	rollback := "volume rollback -n " + s.name + " "

	s.wantOutput(rollback+"data --to monday", 2, "would go back to snapshot monday", "in pool "+s.name, "pod db-0 would be evicted", "--yes")
	s.wantOutput(rollback+"nothing --to monday --yes", 2, "not found")
	s.wantOutput(rollback+"data --to sunday --yes", 2, "not found")
	s.wantOutput(rollback+"data --to first --yes", 2, "of another volume")
	s.wantOutput(rollback+"data --to monday --keep-as first --yes", 2, "exists")
	s.wantOutput(rollback+"data --to monday --keep-in none --yes", 2, "cannot be kept")
	s.wantOutput(rollback+"solo --to first --yes", 2, "bare has no controller", "--force")
	allow := s.forbidEviction()
	s.eventually(func() error {
		if out, _ := s.berth(strings.Fields(rollback + "data --to monday")...); !hasAll(out, "cannot be evicted", "nothing was changed") {
			return fmt.Errorf("under a budget it says %s", out)
		}
		return nil
	})
	allow()
	if before.object().Spec.Rollback != nil || must(s.api.Pods.In(s.name).Get(s.ctx, "db-0")).UID != pod.UID {
		s.Fatal("a refusal has changed something")
	}

	s.wantOutput(rollback+"data --to monday --keep-as tuesday --yes", 0, "is rolled back to snapshot monday", "kept as snapshot tuesday")
	tenant.stop()
	s.awaitDatabase(s.a)
	after := s.bound("data")
	if after.handle != before.handle || after.persistent.Name != before.persistent.Name || after.persistent.Spec.ClaimRef.UID != before.persistent.Spec.ClaimRef.UID {
		s.Errorf("the PersistentVolume is %v, and was %v", after.persistent, before.persistent)
	}
	after.wantData("monday")
	after.use(func(file *os.File) {
		if size := must(file.Stat()).Size(); size != dataOffset+int64(len("monday")) {
			s.Errorf("the file has %d bytes", size)
		}
	})
	s.wantOutput(rollback+"solo --to first --keep-as later --force --yes", 0)
	s.bound("solo").wantData("first")

	// The snapshot that was kept has the pod's last write, and serves on another node too.
	s.wantOutput("volume move data --to node-b -n "+s.name, 0)
	s.awaitDatabase(s.b)
	s.wantOutput(rollback+"data --to tuesday --keep-as wednesday --yes", 0)
	s.bound("data").use(func(file *os.File) {
		got := make([]byte, 8)
		if must(file.ReadAt(got, pageAt(tenant.synced))); binary.BigEndian.Uint64(got) != tenant.synced {
			s.Errorf("write %d is lost", tenant.synced)
		}
	})
	s.wantOutput("check", 0)
	for _, name := range []string{"monday", "tuesday", "wednesday", "first", "later"} {
		s.deleteSnapshot(name)
	}
}

// askRollback writes a Volume's spec as the command does, and returns a way to wait for the result.
func (v volume) askRollback(id, snapshot string, edit func(*v1alpha1.VolumeRollback)) (await func(metav1.ConditionStatus, string)) {
	v.check(v.api.Volumes.Edit(v.ctx, v.handle, func(object *v1alpha1.Volume) {
		object.Spec.Rollback = &v1alpha1.VolumeRollback{ID: id, VolumeUID: object.UID, Snapshot: snapshot, KeepAs: id}
		edit(object.Spec.Rollback)
	}))
	return func(want metav1.ConditionStatus, words string) {
		v.Helper()
		v.eventually(func() error {
			if object := v.object(); model.RollbackCondition(object).Status != want || !hasAll(model.RollbackCondition(object).Message, words) || object.Annotations[v1alpha1.ParkedAnnotation] != "" {
				return fmt.Errorf("the Volume is %+v", object)
			}
			return nil
		})
	}
}

func aRollbackOutlastsAKilledAgentOrController(s *scene) {
	stopSnapshots := s.startSnapshots()
	s.filePool("100Mi", s.a)
	s.claim("data", "16Mi", marked(s.a))
	v := s.bound("data").write("monday")
	s.snapshot("monday", "data")
	_, content := s.taken("monday")
	monday, asIs := content.Status.SnapshotHandle, func(*v1alpha1.VolumeRollback) {}
	v.write("friday")

	v.askRollback("restored", monday, func(r *v1alpha1.VolumeRollback) { r.VolumeUID = "another" })(metav1.ConditionFalse, "another Volume object")
	s.dieAt(s.a, failpoint.CopyThawed)
	await := v.askRollback("interrupted", monday, asIs)
	s.a.agent.Wait()
	s.a.start(s.T)
	await(metav1.ConditionFalse, "interrupted")
	v.wantData("friday")

	s.dieAt(s.a, failpoint.RollbackAdvanced)
	await = v.askRollback("finished", monday, asIs)
	s.a.agent.Wait()
	s.a.start(s.T)
	await(metav1.ConditionTrue, "")
	v.wantData("monday")
	// A rollback that stays in the spec is not done again.
	v.write("sunday")
	s.a.stop(s.T)
	s.a.start(s.T)
	v.wantData("sunday")

	// No kubelet says that the pod runs, so it counts as a successor that has come too soon.
	s.database(nil, "data")
	tenant := s.tenant("data", 0)
	stopSnapshots()
	s.controllerDiesAt(failpoint.MoveUnbound)
	await = v.askRollback("repointed", monday, asIs)
	s.leader.controller.Wait()
	s.wantOutput("check --repair", 0)
	s.restoreController()
	s.runSnapshots()
	await(metav1.ConditionTrue, "")
	tenant.stop()
	s.awaitDatabase(s.a)
	if v = s.bound("data"); v.persistent.Spec.PersistentVolumeReclaimPolicy != corev1.PersistentVolumeReclaimDelete {
		s.Errorf("the PersistentVolume is %v", v.persistent)
	}
	v.wantData("monday")
	for _, name := range []string{"monday", "finished", "repointed"} {
		s.deleteSnapshot(name)
	}
}
