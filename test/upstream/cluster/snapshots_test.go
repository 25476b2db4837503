package cluster_test

import (
	"fmt"
	"path/filepath"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/model/snapshot"
	"berth.io/berth/test/upstream/controlplane"
)

// startSnapshots installs the snapshot API, with a class named as the scene is, and runs its programs.
func (s *scene) startSnapshots() (stop func()) {
	s.install(s.T, "--set=snapshots.install=true")
	class := fmt.Sprintf(`{"apiVersion": %q, "kind": "VolumeSnapshotClass", "metadata": {"name": %q}, "driver": "csi.berth.io", "deletionPolicy": "Delete"}`, snapshot.APIVersion, s.name)
	s.eventually(func() error {
		return s.admin.RESTClient().Post().AbsPath("/apis", snapshot.APIVersion, "volumesnapshotclasses").
			SetHeader("Content-Type", "application/json").Body([]byte(class)).Do(s.ctx).Error()
	})
	// The programs look for the CRDs of groups only as they start.
	for _, resource := range []string{"volumegroupsnapshots", "volumegroupsnapshotcontents", "volumegroupsnapshotclasses"} {
		s.eventually(func() error { return s.groups("GET", resource).Do(s.ctx).Error() })
	}
	return s.runSnapshots()
}

func (s *scene) runSnapshots() (stop func()) {
	programs := []*controlplane.Process{
		s.sidecar("snapshot-controller"),
		s.sidecar("csi-snapshotter", "--csi-address="+s.leader.socket, "--extra-create-metadata"),
	}
	return func() {
		for _, program := range programs {
			program.Kill()
		}
	}
}

func (s *scene) applySnapshot(name string, spec snapshot.Spec) *snapshot.VolumeSnapshot {
	return must(s.api.Snapshots.Create(s.ctx, &snapshot.VolumeSnapshot{ObjectMeta: metav1.ObjectMeta{Namespace: s.name, Name: name}, Spec: spec}))
}

func (s *scene) snapshot(name, claim string) *snapshot.VolumeSnapshot {
	return s.applySnapshot(name, snapshot.Spec{Source: snapshot.Source{PersistentVolumeClaimName: claim}, VolumeSnapshotClassName: s.name})
}

func (s *scene) awaitSnapshot(name string, accept func(snapshot.Status) bool) (object *snapshot.VolumeSnapshot) {
	s.Helper()
	s.eventually(func() error {
		if object = must(s.api.Snapshots.In(s.name).Get(s.ctx, name)); !accept(object.Status) {
			return fmt.Errorf("the status of snapshot %s is %+v", name, object.Status)
		}
		return nil
	})
	return object
}

// taken waits for a VolumeSnapshot to be ready, and returns it with its content.
func (s *scene) taken(name string) (*snapshot.VolumeSnapshot, *snapshot.VolumeSnapshotContent) {
	s.Helper()
	object := s.awaitSnapshot(name, func(status snapshot.Status) bool { return status.ReadyToUse })
	return object, must(s.api.SnapshotContents.Get(s.ctx, object.Status.BoundVolumeSnapshotContentName))
}

// refused waits for the answer that the snapshotter gets when it asks again.
func (s *scene) refused(name string, words ...string) {
	s.Helper()
	s.awaitSnapshot(name, func(status snapshot.Status) bool {
		if status.ReadyToUse {
			s.Fatalf("snapshot %s was taken", name)
		}
		return hasAll(status.Error.Message, append(words, "this is final")...)
	})
}

// askAgain waits until the snapshotter has had two more answers for a snapshot, and so one to a call that began after now.
func (s *scene) askAgain(name string) {
	s.Helper()
	content := "snapcontent-" + string(must(s.api.Snapshots.In(s.name).Get(s.ctx, name)).UID)
	for range 2 {
		s.check(s.api.SnapshotContents.Patch(s.ctx, must(s.api.SnapshotContents.Get(s.ctx, content)), map[string]any{"status": map[string]any{"error": nil}}, "status"))
		s.eventually(func() error {
			text := string(must(s.admin.RESTClient().Get().AbsPath("/apis", snapshot.APIVersion, "volumesnapshotcontents", content).DoRaw(s.ctx)))
			if hasAll(text, `"readyToUse":true`) {
				s.Fatalf("snapshot %s was taken after it was refused", name)
			} else if !hasAll(text, `"error":`) {
				return fmt.Errorf("the content is %s", text)
			}
			return nil
		})
	}
}

func (s *scene) deleteSnapshot(name string) {
	s.Helper()
	s.check(s.api.Snapshots.Delete(s.ctx, must(s.api.Snapshots.In(s.name).Get(s.ctx, name))))
	s.eventually(func() error {
		if object := must(s.api.Snapshots.In(s.name).Find(s.ctx, name)); object != nil {
			return fmt.Errorf("snapshot %s is still there: %+v", name, object)
		}
		return nil
	})
}

func (s *scene) wantNoImages(n *node, pattern string) {
	s.Helper()
	s.eventually(func() error {
		if files := must(filepath.Glob(filepath.Join(n.dir, s.name, pattern+".img"))); len(files) > 0 {
			return fmt.Errorf("%s still has %v", n.name, files)
		}
		return nil
	})
}

func aRefusedSnapshotIsNeverTakenAndCanBeDeleted(s *scene) {
	s.startSnapshots()
	s.filePool("32Mi", s.a)
	s.claim("data", "16Mi", marked(s.a))
	filler := s.claim("filler", "16Mi", marked(s.a))
	s.bound("data")
	s.bound("filler")
	for _, name := range []string{"deleted", "kept"} {
		s.snapshot(name, "data")
		s.awaitSnapshot(name, func(status snapshot.Status) bool { return hasAll(status.Error.Message, "free") })
	}
	s.deleteSnapshot("deleted")

	s.check(s.api.Claims.Delete(s.ctx, filler))
	s.awaitCapacity(map[string]string{s.a.id: "16Mi"})
	s.askAgain("kept")
	s.wantOutput("check", 1, "volumesnapshot "+s.name+"/kept it was not taken")
	s.deleteSnapshot("kept")

	// The name is free for another try. That snapshot is erased even without its Volume.
	s.snapshot("kept", "data")
	_, content := s.taken("kept")
	s.check(s.api.Volumes.Delete(s.ctx, must(s.api.Volumes.Get(s.ctx, content.Status.SnapshotHandle))))
	s.deleteSnapshot("kept")
	if left := must(filepath.Glob(filepath.Join(s.a.dir, s.name, "snapshot-*"))); len(left) > 0 {
		s.Errorf("%v is left", left)
	}
}

func aSnapshotThatWasInterruptedOrKeptWaitingFails(s *scene) {
	s.startSnapshots()
	s.filePool("64Mi", s.a)
	s.claim("data", "16Mi", marked(s.a))
	s.bound("data").write("monday")
	s.dieAt(s.a, failpoint.CreateReserved)
	s.snapshot("interrupted", "data")
	s.a.agent.Wait()
	s.a.start(s.T)
	s.refused("interrupted", "interrupted before")

	// The node falls silent only once the snapshot's Volume is there.
	s.a.agent.Kill()
	waiting := s.snapshot("waiting", "data")
	s.eventually(func() error { return second(s.api.Volumes.Get(s.ctx, "snapshot-"+string(waiting.UID))) })
	s.check(s.api.Leases.Patch(s.ctx, must(s.api.Leases.In(installation).Get(s.ctx, "agent."+s.a.name)), map[string]any{"spec": map[string]any{"leaseDurationSeconds": 1}}))
	s.refused("waiting", "silent")
	s.deleteSnapshot("interrupted")
	s.a.start(s.T)
	s.askAgain("waiting")
	s.deleteSnapshot("waiting")
	s.eventually(func() error { return s.hasVolumes(1) })
	s.wantNoImages(s.a, "snapshot-*")
}

func aSnapshotReturnsByNameAfterLostObjects(s *scene) {
	stop := s.startSnapshots()
	s.filePool("96Mi", s.a)
	s.claim("data", "16Mi", marked(s.a))
	source := s.bound("data").write("good")
	s.snapshot("before", "data")
	object, content := s.taken("before")
	handle, when := content.Status.SnapshotHandle, object.Status.CreationTime
	source.write("ruin")
	stop()
	lose(s, s.api.Snapshots, object)
	lose(s, s.api.SnapshotContents, content)
	s.check(s.api.Volumes.Delete(s.ctx, must(s.api.Volumes.Get(s.ctx, handle))))
	s.wantOutput("check", 1, handle+" node node-a has it")
	stop = s.runSnapshots()

	s.snapshot("before", "data")
	s.refused("before", "check --repair")
	s.deleteSnapshot("before")
	s.wantOutput("check --repair", 0, "for the next VolumeSnapshot named "+s.name+"/before", "agree")
	s.snapshot("before", "data")
	if object, content = s.taken("before"); content.Status.SnapshotHandle != handle || !object.Status.CreationTime.Equal(when) {
		s.Errorf("the name now means %s of %v, and meant %s of %v", content.Status.SnapshotHandle, object.Status.CreationTime, handle, when)
	}

	// This time the VolumeSnapshot survives its content.
	stop()
	lose(s, s.api.SnapshotContents, content)
	s.wantOutput("check --repair", 0, "for VolumeSnapshot "+s.name+"/before", "agree")
	s.runSnapshots()
	s.claim("restored", "16Mi", marked(s.a), copying(placement.SnapshotGroup, "VolumeSnapshot", "before"))
	s.bound("restored").wantData("good")

	// A name that was given up on purpose is free, though its snapshot is retained.
	s.deleteSnapshot("before")
	s.snapshot("before", "data")
	if _, next := s.taken("before"); next.Status.SnapshotHandle == handle {
		s.Error("a new snapshot is the retained one")
	}
	s.wantOutput("check", 0, "agree")
	s.deleteSnapshot("before")
	s.check(s.api.SnapshotContents.Patch(s.ctx, content, map[string]any{"spec": map[string]any{"deletionPolicy": snapshot.Delete}}))
	s.check(s.api.SnapshotContents.Delete(s.ctx, must(s.api.SnapshotContents.Get(s.ctx, content.Name))))
	s.wantNoImages(s.a, "snapshot-*")
	s.awaitNoContents()
}

func (s *scene) awaitNoContents() {
	s.Helper()
	s.eventually(func() error {
		if left := must(s.api.SnapshotContents.List(s.ctx)); len(left) > 0 {
			return fmt.Errorf("the contents %+v are left", left)
		}
		return nil
	})
}

// importSnapshot gives a handle to a VolumeSnapshot, as Velero does.
func (s *scene) importSnapshot(name, handle string, policy snapshot.DeletionPolicy) *snapshot.VolumeSnapshotContent {
	content := &snapshot.VolumeSnapshotContent{ObjectMeta: metav1.ObjectMeta{Name: s.name + name}, Spec: snapshot.ContentSpec{
		Driver: "csi.berth.io", DeletionPolicy: policy, Source: snapshot.ContentSource{SnapshotHandle: handle},
	}}
	content.Spec.VolumeSnapshotRef.Namespace, content.Spec.VolumeSnapshotRef.Name = s.name, name
	content = must(s.api.SnapshotContents.Create(s.ctx, content))
	s.applySnapshot(name, snapshot.Spec{Source: snapshot.Source{VolumeSnapshotContentName: content.Name}})
	return content
}

func aSnapshotFollowsAContentThatIsRebound(s *scene) {
	s.startSnapshots()
	s.filePool("32Mi", s.a)
	s.claim("data", "16Mi", marked(s.a))
	s.bound("data")
	s.snapshot("first", "data")
	first, content := s.taken("first")
	s.check(s.api.SnapshotContents.Patch(s.ctx, content, map[string]any{"spec": map[string]any{"deletionPolicy": snapshot.Retain}}))
	other := s.neighbour()
	other.importSnapshot("second", content.Status.SnapshotHandle, snapshot.Delete)
	if object, _ := other.taken("second"); !object.Status.CreationTime.Equal(first.Status.CreationTime) {
		s.Errorf("a snapshot of %v is said to be of %v", first.Status.CreationTime, object.Status.CreationTime)
	}
	s.check(s.api.Snapshots.Patch(s.ctx, first, map[string]any{"metadata": map[string]any{"finalizers": nil}}))
	s.deleteSnapshot("first")
	lose(s, s.api.SnapshotContents, content)
	s.awaitLabel(s.a, content.Status.SnapshotHandle, other.name, "second")
	other.deleteSnapshot("second")

	absent := s.importSnapshot("absent", "snapshot-absent", snapshot.Delete)
	s.awaitSnapshot("absent", func(status snapshot.Status) bool { return !status.ReadyToUse && status.Error.Message != "" })
	s.wantOutput("check", 1, absent.Name+" its snapshot snapshot-absent has no Volume")
	s.deleteSnapshot("absent")
	s.awaitNoContents()
}
