package cluster_test

import (
	"fmt"
	"os"
	"path/filepath"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model/nodecapacity"
	"berth.io/berth/test/upstream/controlplane"
)

// neighbour returns the scene as another namespace sees it.
func (s *scene) neighbour() *scene {
	other := *s
	other.name += "-other"
	must(s.admin.CoreV1().Namespaces().Create(s.ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: other.name}}, metav1.CreateOptions{}))
	s.Cleanup(func() {
		s.check(s.admin.CoreV1().PersistentVolumeClaims(other.name).DeleteCollection(s.ctx, metav1.DeleteOptions{}, metav1.ListOptions{}))
	})
	return &other
}

func (s *scene) awaitLabel(n *node, handle, namespace, name string) {
	s.Helper()
	s.eventually(func() error {
		var text []byte
		for _, file := range must(filepath.Glob(filepath.Join(n.dir, s.name, handle+".*"))) {
			if filepath.Ext(file) != ".img" {
				text, _ = os.ReadFile(file) // It may be a draft that has gone.
			}
			if hasAll(string(text), fmt.Sprintf(`"claimNamespace": %q`, namespace), fmt.Sprintf(`"claimName": %q`, name)) {
				return nil
			}
		}
		return fmt.Errorf("the label of %s is %s", handle, text)
	})
}

func (v volume) setPolicy(policy corev1.PersistentVolumeReclaimPolicy) {
	v.Helper()
	v.check(v.api.PersistentVolumes.Patch(v.ctx, v.persistent, map[string]any{"spec": map[string]any{"persistentVolumeReclaimPolicy": policy}}))
}

func (s *scene) deleteClaim(name string) {
	s.Helper()
	s.check(s.api.Claims.Delete(s.ctx, must(s.api.Claims.In(s.name).Get(s.ctx, name))))
	s.eventually(func() error {
		if must(s.api.Claims.In(s.name).Find(s.ctx, name)) != nil {
			return fmt.Errorf("claim %s is still there", name)
		}
		return nil
	})
}

func (v volume) awaitNoPersistent() {
	v.Helper()
	v.eventually(func() error {
		if pv := must(v.api.PersistentVolumes.Find(v.ctx, v.persistent.Name)); pv != nil {
			return fmt.Errorf("PersistentVolume %s is %+v", pv.Name, pv.Status)
		}
		return nil
	})
}

// release retains the volume, and deletes its claim.
func (v volume) release() {
	v.Helper()
	v.setPolicy(corev1.PersistentVolumeReclaimRetain)
	v.deleteClaim(v.persistent.Spec.ClaimRef.Name)
}

func naming(pv string) claimEdit {
	return func(claim *corev1.PersistentVolumeClaim) { claim.Spec.VolumeName = pv }
}

// rebind gives a released volume to a new claim, through the PersistentVolume of that name. It makes one if the name is new.
func (v volume) rebind(to *scene, claim, name string) volume {
	v.Helper()
	ref := &corev1.ObjectReference{Namespace: to.name, Name: claim}
	if name == v.persistent.Name {
		v.check(v.api.PersistentVolumes.Patch(v.ctx, v.persistent, map[string]any{"spec": map[string]any{
			"claimRef": map[string]any{"namespace": ref.Namespace, "name": ref.Name, "uid": nil, "resourceVersion": nil},
		}}))
	} else {
		pv := &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: name, Annotations: v.persistent.Annotations}, Spec: *v.persistent.Spec.DeepCopy()}
		pv.Spec.ClaimRef, pv.Spec.PersistentVolumeReclaimPolicy = ref, corev1.PersistentVolumeReclaimRetain
		must(v.api.PersistentVolumes.Create(v.ctx, pv))
	}
	to.claim(claim, "16Mi", ofClass(v.persistent.Spec.StorageClassName), naming(name))
	return to.bound(claim)
}

func aReboundVolumeReturnsToItsSecondClaim(s *scene) {
	s.filePool("32Mi", s.a)
	other := s.neighbour()
	s.claim("edited", "16Mi", marked(s.a))
	s.claim("copied", "16Mi", marked(s.a))
	edited, copied := s.bound("edited"), s.bound("copied")
	edited.release()
	copied.release()
	s.a.stop(s.T)
	lose(s, s.api.PersistentVolumes, copied.persistent)
	edited, copied = edited.rebind(other, "one", edited.handle), copied.rebind(other, "two", s.name+"-clone")
	s.a.start(s.T, "--listen=127.0.0.1:0")
	s.awaitLabel(s.a, edited.handle, other.name, "one")
	s.awaitLabel(s.a, copied.handle, other.name, "two")
	s.awaitMetric(s.a, fmt.Sprintf(`namespace=%q,persistentvolumeclaim="one"`, other.name), fmt.Sprintf(`namespace=%q,persistentvolumeclaim="two"`, other.name))
	s.wantOutput("volumes", 0, other.name+"/one", other.name+"/two")
	s.wantOutput("check", 0, "agree")
	edited.write("the second's")
	copied.write("the second's too")

	other.deleteClaim("one")
	edited.lose()
	copied.lose()
	s.reimage(s.a)
	s.a.start(s.T)
	s.wantOutput("check --repair", 0, "for the next claim named "+other.name+"/one", "for claim "+other.name+"/two", "agree")
	other.claim("one", "16Mi", ofClass(s.name))
	for claim, text := range map[string]string{"one": "the second's", "two": "the second's too"} {
		v := other.bound(claim)
		v.wantData(text)
		v.setPolicy(corev1.PersistentVolumeReclaimDelete)
	}
}

func aVolumeReboundWithNoControllerNeverReturnsToItsFirstClaim(s *scene) {
	s.filePool("48Mi", s.a)
	other := s.neighbour()
	volumes := map[string]volume{}
	for _, name := range []string{"lost", "repaired", "followed"} {
		s.claim(name, "16Mi", marked(s.a))
		volumes[name] = s.bound(name)
		volumes[name].release()
	}
	s.leader.stop(s.T)
	lost := volumes["lost"].rebind(other, "lost", volumes["lost"].handle).write("the second's")
	repaired := volumes["repaired"].rebind(other, "repaired", volumes["repaired"].handle)
	s.wantOutput("check", 1, "gives it to "+other.name+"/lost, but it is recorded for "+s.name+"/lost")
	other.deleteClaim("lost")
	lost.lose()
	s.wantOutput("check --repair", 1, lost.handle+" it has no PersistentVolume, and is left alone", "recorded it for "+other.name+"/repaired")
	s.awaitLabel(s.a, repaired.handle, other.name, "repaired")

	// This is also how release 0.1.0 leaves a volume: rebound, and even released again, with nothing recorded.
	followed := volumes["followed"].rebind(other, "followed", volumes["followed"].handle)
	other.deleteClaim("followed")
	s.leader = s.startReplica()
	s.awaitLabel(s.a, followed.handle, other.name, "followed")
	lost.erase()
	repaired.setPolicy(corev1.PersistentVolumeReclaimDelete)
	followed.setPolicy(corev1.PersistentVolumeReclaimDelete)
}

func aVolumeIsKeptWhileAnotherPersistentVolumeHasIt(s *scene) {
	s.filePool("16Mi", s.a)
	s.claim("first", "16Mi", marked(s.a))
	first := s.bound("first").write("precious")
	next := first.rebind(s, "second", s.name+"-clone")
	s.wantOutput("check", 1, "several PersistentVolumes give it to claims")
	s.deleteClaim("first")
	first.awaitPersistentEvent("is kept, because PersistentVolume " + next.persistent.Name)
	next.wantData("precious")
	s.awaitLabel(s.a, next.handle, s.name, "second")

	// The first one's policy does not outrank the second's.
	s.deleteClaim("second")
	s.eventually(func() error {
		if phase := must(s.api.PersistentVolumes.Get(s.ctx, next.persistent.Name)).Status.Phase; phase != corev1.VolumeReleased {
			return fmt.Errorf("it is %s", phase)
		}
		return nil
	})
	first.awaitPersistentEvent("is Released")
	next.setPolicy(corev1.PersistentVolumeReclaimDelete)
	first.awaitNoPersistent()
	next.awaitNoPersistent()
}

func (v volume) awaitPersistentEvent(words ...string) {
	v.Helper()
	elsewhere := *v.scene
	elsewhere.name = metav1.NamespaceDefault
	elsewhere.awaitEvent(v.persistent.Name, words...)
}

func aClaimWhoseVolumeObjectIsMissingIsErased(s *scene) {
	s.filePool("32Mi", s.a)
	s.claim("one", "16Mi", marked(s.a))
	s.claim("two", "16Mi", marked(s.a))
	one, two := s.bound("one").write("secret"), s.bound("two").write("secret")
	wantErased := func(v volume) {
		v.awaitNoPersistent()
		if left := must(filepath.Glob(filepath.Join(s.a.dir, s.name, v.handle+".*"))); len(left) > 0 {
			s.Fatalf("the PersistentVolume is gone, and %v is left", left)
		}
	}
	s.check(s.api.Volumes.Delete(s.ctx, one.object()))
	s.deleteClaim("one")
	wantErased(one)

	// This one's Volume goes while its deletion waits for the agent.
	s.a.stop(s.T)
	s.deleteClaim("two")
	s.eventually(func() error {
		if !two.object().Spec.Erase {
			return fmt.Errorf("the Volume is %+v", two.object().Spec)
		}
		return s.api.Volumes.Delete(s.ctx, two.object())
	})
	s.a.start(s.T)
	wantErased(two)
}

func aVolumeThatItsNodeCannotSeeIsNotCalledErased(s *scene) {
	s.filePool("16Mi", s.a)
	s.claim("data", "16Mi", marked(s.a))
	v := s.bound("data").write("secret")
	pool := must(s.api.Pools.Get(s.ctx, s.name))
	s.reimage(s.a)
	s.check(s.api.Pools.Delete(s.ctx, pool))
	s.a.start(s.T)
	s.deleteClaim("data")
	v.awaitPersistentEvent("its data may be left", "no pool")
	s.wantOutput("check", 1, v.handle+" on node node-a it is not erased yet")
	must(s.api.Pools.Create(s.ctx, &v1alpha1.Pool{ObjectMeta: metav1.ObjectMeta{Name: pool.Name}, Spec: pool.Spec}))
	v.awaitNoPersistent()
	s.wantNoImages(s.a, "*")
}

func aSavedClaimNeverStartsEmpty(s *scene) {
	s.filePool("48Mi", s.a)
	s.claim("data", "16Mi", marked(s.a))
	v := s.bound("data").write("precious")
	v.release()
	v.lose()
	s.claim("data", "16Mi", marked(s.a), naming(v.handle))
	s.claim("elsewhere", "16Mi", marked(s.a), naming("pvc-of-another-cluster"))
	// A claim beside them brings in those of its pod that have no volume.
	s.pod("db", "data", "elsewhere", "new")
	s.claim("new", "16Mi", marked(s.a))
	s.bound("new")
	s.check(s.hasVolumes(1))
	s.wantOutput("check --repair", 1, "for claim "+s.name+"/data", "claim "+s.name+"/elsewhere it names pvc-of-another-cluster")
	v = s.bound("data")
	v.wantData("precious")
	v.setPolicy(corev1.PersistentVolumeReclaimDelete)
}

func aGarbledMirrorStopsNoNodeForGood(s *scene) {
	disk := s.plug(s.b)
	s.wholePool(s.name, s.b)
	s.claim("data", "16Mi", marked(s.b), raw)
	v := s.bound("data").write("precious")
	root := filepath.Join(s.b.dir, "root")
	garble := func() {
		s.b.stop(s.T)
		s.check(s.api.NodeStorages.Patch(s.ctx, s.b.storage(s.T), map[string]any{"status": map[string]any{"owners": `{"version": 1, "dis`}}, "status"))
		s.check(os.Remove(filepath.Join(root, "storage", "ledger.db")))
	}
	garble()
	s.b.start(s.T)
	v.wantData("precious")

	garble()
	s.check(os.Remove(filepath.Join(root, "owners.json")))
	s.b.agent = controlplane.Run(s.root, s.b.agentCommand())
	s.eventually(func() error {
		if silence := nodecapacity.Silence(s.b.storage(s.T)); !hasAll(silence, "status.owners", "is corrupt") {
			return fmt.Errorf("the silence is %q", silence)
		}
		return nil
	})
	s.wantOutput("check --repair", 1, "rebuilt its ledger", "it is SetAside")
	id := s.awaitDisk(s.b, disk, "SetAside").ID
	s.deleteClaim("data")
	if v.awaitPersistentEvent("its data may be left", "nothing says whose it is"); !holds(disk, "precious") {
		s.Error("the disk has lost its data")
	}
	s.wantOutput("disk wipe --yes "+id, 0, "wiped")
	v.awaitNoPersistent()
}
