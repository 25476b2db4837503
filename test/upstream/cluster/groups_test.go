package cluster_test

import (
	"encoding/json"
	"fmt"
	"path/filepath"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/model/schedule"
	"berth.io/berth/internal/model/snapshot"
)

func ofApp(app string) claimEdit {
	return func(claim *corev1.PersistentVolumeClaim) { claim.Labels = map[string]string{"app": app} }
}

func (s *scene) groups(verb string, path ...string) *rest.Request {
	return s.admin.RESTClient().Verb(verb).AbsPath(append([]string{"/apis", snapshot.GroupAPIVersion}, path...)...).SetHeader("Content-Type", "application/json")
}

// startGroups is startSnapshots, with a class for groups too.
func (s *scene) startGroups() {
	s.startSnapshots()
	class := fmt.Sprintf(`{"apiVersion": %q, "kind": "VolumeGroupSnapshotClass", "metadata": {"name": %q}, "driver": "csi.berth.io", "deletionPolicy": "Delete"}`, snapshot.GroupAPIVersion, s.name)
	s.check(s.groups("POST", "volumegroupsnapshotclasses").Body([]byte(class)).Do(s.ctx).Error())
}

func (s *scene) groupSnapshot(name, app string) {
	s.check(s.groups("POST", "namespaces", s.name, "volumegroupsnapshots").Body(must(json.Marshal(snapshot.VolumeGroupSnapshot{
		TypeMeta: metav1.TypeMeta{APIVersion: snapshot.GroupAPIVersion, Kind: "VolumeGroupSnapshot"}, ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec: snapshot.GroupSpec{VolumeGroupSnapshotClassName: s.name, Source: snapshot.GroupSource{Selector: &metav1.LabelSelector{MatchLabels: map[string]string{"app": app}}}},
	}))).Do(s.ctx).Error())
}

// awaitGroup waits for a group to be ready, or with words for it to be refused for good.
func (s *scene) awaitGroup(name string, words ...string) (group snapshot.VolumeGroupSnapshot) {
	s.Helper()
	s.eventually(func() error {
		s.check(json.Unmarshal(must(s.groups("GET", "namespaces", s.name, "volumegroupsnapshots", name).DoRaw(s.ctx)), &group))
		if group.Status.ReadyToUse != (words == nil) || words != nil && !hasAll(group.Status.Error.Message, append(words, "this is final")...) {
			return fmt.Errorf("the status of group %s is %+v", name, group.Status)
		}
		return nil
	})
	return group
}

func (s *scene) deleteGroup(name string) {
	s.Helper()
	s.check(s.groups("DELETE", "namespaces", s.name, "volumegroupsnapshots", name).Do(s.ctx).Error())
	s.eventually(func() error {
		if text, err := s.groups("GET", "namespaces", s.name, "volumegroupsnapshots", name).DoRaw(s.ctx); !apierrors.IsNotFound(err) {
			return fmt.Errorf("group %s is still there: %s", name, text)
		}
		return nil
	})
}

func aGroupIsTakenAtOneMomentOrRefusedForGood(s *scene) {
	s.startGroups()
	s.filePool("128Mi", s.a, s.b)
	s.claim("data", "16Mi", marked(s.a), ofApp("db"))
	s.claim("wal", "16Mi", marked(s.a), ofApp("db"))
	s.claim("near", "16Mi", marked(s.a), ofApp("apart"))
	s.claim("far", "16Mi", marked(s.b), ofApp("apart"))
	s.bound("data").write("rows")
	wal := s.bound("wal").write("log")
	s.bound("near")
	s.bound("far")

	s.groupSnapshot("apart", "apart")
	s.awaitGroup("apart", s.name+"/near", s.name+"/far", "only one node's volumes")
	s.dieAt(s.a, failpoint.CreateMade)
	s.groupSnapshot("interrupted", "db")
	s.a.agent.Wait()
	s.a.start(s.T)
	s.awaitGroup("interrupted", "interrupted before")
	s.wantNoImages(s.a, "snapshot-*")

	s.groupSnapshot("whole", "db")
	group := s.awaitGroup("whole")
	wal.write("bad")
	member, _ := s.taken(snapshot.MemberName(string(group.UID), wal.handle))
	if images := must(filepath.Glob(filepath.Join(s.a.dir, s.name, "snapshot-*.img"))); len(images) != 2 || !member.Status.CreationTime.Equal(group.Status.CreationTime) {
		s.Errorf("a group of %v has %v, and a member of %v", group.Status.CreationTime, images, member.Status.CreationTime)
	}
	s.claim("restored", "16Mi", marked(s.a), copying(placement.SnapshotGroup, "VolumeSnapshot", member.Name))
	s.bound("restored").wantData("log")
	s.claim("reader", "16Mi", marked(s.a), copying(placement.SnapshotGroup, "VolumeSnapshot", member.Name), func(claim *corev1.PersistentVolumeClaim) {
		claim.Spec.AccessModes = []corev1.PersistentVolumeAccessMode{corev1.ReadOnlyMany}
	})
	s.bound("reader")
	s.wantOutput("check", 0, "agree")

	for _, name := range []string{"apart", "interrupted", "whole"} {
		s.deleteGroup(name)
	}
	s.wantNoImages(s.a, "snapshot-*")
	s.awaitNoContents()
}

func (s *scene) awaitPolicy(reason string, words ...string) {
	s.Helper()
	s.eventually(func() error {
		policy := must(s.api.SnapshotPolicies.Get(s.ctx, s.name))
		if !slices.ContainsFunc(policy.Status.Conditions, func(c metav1.Condition) bool {
			return c.Reason == reason && c.ObservedGeneration == policy.Generation && hasAll(c.Message, words...)
		}) {
			return fmt.Errorf("the policy's status is %+v", policy.Status)
		}
		return nil
	})
}

func aPolicyTakesAndDeletesSnapshotsAndShowsFailures(s *scene) {
	s.startSnapshots()
	s.filePool("128Mi", s.a)
	s.claim("data", "16Mi", marked(s.a), ofApp("db"))
	s.claim("other", "16Mi", marked(s.a))
	s.bound("data")
	s.bound("other")
	s.snapshot("mine", "data")
	policy := must(s.api.SnapshotPolicies.Create(s.ctx, &v1alpha1.SnapshotPolicy{ObjectMeta: metav1.ObjectMeta{Name: s.name}, Spec: v1alpha1.SnapshotPolicySpec{
		Claims:   v1alpha1.ClaimSelector{Namespaces: []string{s.name}, Selector: &metav1.LabelSelector{MatchLabels: map[string]string{"app": "db"}}},
		Schedule: "often", VolumeSnapshotClassName: "absent", Keep: v1alpha1.Retention{Last: 1},
	}}))
	edit := func(field, value string) {
		s.check(s.api.SnapshotPolicies.Patch(s.ctx, policy, map[string]any{"spec": map[string]any{field: value}}))
	}
	s.awaitPolicy(schedule.ReasonInvalid, "spec.schedule")
	edit("schedule", "@every 1s")
	s.awaitPolicy(schedule.ReasonFailing, "absent")

	edit("volumeSnapshotClassName", s.name)
	own, seen := s.api.Snapshots.In(s.name).Labelled(v1alpha1.SnapshotPolicyLabel), map[string]bool{}
	s.eventually(func() error {
		for _, made := range must(own.List(s.ctx)) {
			if made.Status.ReadyToUse {
				seen[made.Name] = true
			}
		}
		if len(seen) < 2 {
			return fmt.Errorf("the policy has made %v", seen)
		}
		return nil
	})
	edit("schedule", "@yearly")
	s.awaitPolicy(schedule.ReasonScheduled)
	var left []*snapshot.VolumeSnapshot
	s.eventually(func() error {
		if left = must(own.List(s.ctx)); len(left) != 1 || !left[0].Status.ReadyToUse || left[0].Spec.Source.PersistentVolumeClaimName != "data" {
			return fmt.Errorf("%d of its snapshots are left", len(left))
		}
		return nil
	})
	s.check(s.api.SnapshotPolicies.Delete(s.ctx, policy))
	s.deleteSnapshot(left[0].Name)
	s.deleteSnapshot("mine")
	s.wantNoImages(s.a, "snapshot-*")
}

func snapshotsWorkWithoutTheCRDsOfGroups(s *scene) {
	s.startSnapshots()()
	for _, resource := range []string{"volumegroupsnapshots", "volumegroupsnapshotcontents", "volumegroupsnapshotclasses"} {
		s.check(s.admin.RESTClient().Delete().AbsPath("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", resource+".groupsnapshot.storage.k8s.io").Do(s.ctx).Error())
		s.eventually(func() error {
			if err := s.groups("GET", resource).Do(s.ctx).Error(); !apierrors.IsNotFound(err) {
				return fmt.Errorf("%s are still served: %w", resource, err)
			}
			return nil
		})
	}
	// The snapshot controller is then the cluster's own.
	s.sidecar("snapshot-controller", "--feature-gates=CSIVolumeGroupSnapshot=false")
	s.sidecar("csi-snapshotter", "--csi-address="+s.leader.socket, "--extra-create-metadata")
	s.filePool("32Mi", s.a)
	s.claim("data", "16Mi", marked(s.a))
	s.bound("data")
	s.snapshot("single", "data")
	s.taken("single")
	s.deleteSnapshot("single")
	s.wantNoImages(s.a, "snapshot-*")
}
