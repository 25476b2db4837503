package cluster_test

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/model/nodecapacity"
)

// tenantPages is a prime, so a tenant's stride visits them all.
const tenantPages = 509

func pageAt(serial uint64) int64 { return dataOffset + int64(serial*89%tenantPages)*4096 }

// tenant is a database in a pod, with its kubelet: it syncs numbered pages all over a volume until its pod is deleted.
type tenant struct {
	volume
	stop func()
	// synced is the number of its last write, once it has stopped.
	synced uint64
}

var mounted = &spec.VolumeCapability{
	AccessMode: &spec.VolumeCapability_AccessMode{Mode: spec.VolumeCapability_AccessMode_SINGLE_NODE_MULTI_WRITER},
	AccessType: &spec.VolumeCapability_Mount{Mount: &spec.VolumeCapability_MountVolume{}},
}

// database makes the StatefulSet db, whose one pod has these claims.
func (s *scene) database(edit func(*corev1.PodSpec), claims ...string) {
	labels, pod := map[string]string{"app": "db"}, s.podTemplate("", claims...).Spec
	if edit != nil {
		edit(&pod)
	}
	must(s.admin.AppsV1().StatefulSets(s.name).Create(s.ctx, &appsv1.StatefulSet{ObjectMeta: metav1.ObjectMeta{Name: "db"}, Spec: appsv1.StatefulSetSpec{
		Selector: &metav1.LabelSelector{MatchLabels: labels}, Template: corev1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: labels}, Spec: pod},
	}}, metav1.CreateOptions{}))
}

// tenant starts one on a claim of the pod db-0, whose writes go on from a number.
func (s *scene) tenant(claim string, after uint64) *tenant {
	s.Helper()
	t := &tenant{volume: s.bound(claim), synced: after}
	var pod *corev1.Pod
	s.eventually(func() (err error) {
		if pod, err = s.api.Pods.In(s.name).Get(s.ctx, "db-0"); err == nil && pod.Spec.NodeName != t.node.name {
			err = fmt.Errorf("the pod is on %q, and its volume on %s", pod.Spec.NodeName, t.node.name)
		}
		return err
	})
	staging := filepath.Join(t.node.dir, "staging-"+claim)
	s.eventually(func() error {
		_, err := t.node.NodeStageVolume(s.ctx, &spec.NodeStageVolumeRequest{VolumeId: t.handle, StagingTargetPath: staging, VolumeCapability: mounted})
		return err
	})
	file := must(os.OpenFile(filepath.Join(staging, "data"), os.O_RDWR|os.O_CREATE, 0o600))
	quit := make(chan struct{})
	var running sync.WaitGroup
	running.Go(func() {
		for running := true; running; {
			running = t.writeOnce(file) && t.runs(pod, quit)
		}
		if err := file.Close(); err != nil {
			s.Error(err)
		}
		// Its agent may be dead just now.
		for unstage := (&spec.NodeUnstageVolumeRequest{VolumeId: t.handle, StagingTargetPath: staging}); second(t.node.NodeUnstageVolume(s.ctx, unstage)) != nil; {
			if async.Sleep(s.Context(), 50*time.Millisecond) != nil {
				return
			}
		}
	})
	t.stop = sync.OnceFunc(func() { close(quit); running.Wait() })
	s.Cleanup(t.stop)
	return t
}

func (t *tenant) writeOnce(file *os.File) bool {
	_, err := file.WriteAt(binary.BigEndian.AppendUint64(nil, t.synced+1), pageAt(t.synced+1))
	if err = errors.Join(err, file.Sync()); err != nil {
		t.Error(err)
		return false
	}
	t.synced++
	return true
}

func (t *tenant) runs(pod *corev1.Pod, quit <-chan struct{}) bool {
	select {
	case <-quit:
		return false
	case <-time.After(25 * time.Millisecond):
		now, err := t.api.Pods.In(t.name).Find(t.ctx, pod.Name)
		return err != nil || now != nil && now.UID == pod.UID
	}
}

// wantOn stops the tenant, and expects its claim to have every write on that node, and nothing else to be left of it on any.
func (t *tenant) wantOn(want *node) {
	t.Helper()
	t.stop()
	v := t.bound(t.persistent.Spec.ClaimRef.Name)
	if v.node != want || v.handle != t.handle || v.persistent.Spec.ClaimRef.UID != t.persistent.Spec.ClaimRef.UID ||
		v.persistent.Spec.PersistentVolumeReclaimPolicy != t.persistent.Spec.PersistentVolumeReclaimPolicy {
		t.Fatalf("the claim's PersistentVolume is %v, want it as it was, on %s", v.persistent, want.name)
	}
	v.use(func(file *os.File) {
		got := make([]byte, 8)
		for serial := t.synced; serial > 0 && serial+tenantPages > t.synced; serial-- {
			if must(file.ReadAt(got, pageAt(serial))); binary.BigEndian.Uint64(got) != serial {
				t.Fatalf("write %d of %d is lost", serial, t.synced)
			}
		}
	})
	for _, n := range t.nodes {
		t.eventually(func() error { return t.onlyIf(n, n == want) })
	}
}

// onlyIf fails unless a node has one copy of the volume if it should, and otherwise none.
func (t *tenant) onlyIf(n *node, should bool) error {
	storage, images := n.storage(t.T), must(filepath.Glob(filepath.Join(n.dir, t.name+"*", t.handle+".*")))
	images = slices.DeleteFunc(images, func(path string) bool { _, err := os.Stat(path); return errors.Is(err, fs.ErrNotExist) })
	if nodecapacity.Counted(storage, t.handle) != should || len(images) != map[bool]int{true: 2}[should] || len(storage.Status.Transfers)+len(storage.Spec.Transfers) > 0 {
		return fmt.Errorf("%s has the files %q, the orders %+v and the transfers %+v", n.name, images, storage.Spec.Transfers, storage.Status.Transfers)
	}
	if should {
		return nil
	}
	_, err := n.NodeStageVolume(t.ctx, &spec.NodeStageVolumeRequest{VolumeId: t.handle, StagingTargetPath: filepath.Join(n.dir, "stray"), VolumeCapability: mounted})
	if err == nil {
		t.Fatalf("%s stages the volume too", n.name)
	}
	return nil
}

// awaitDatabase waits for the pod db-0 to be on a node.
func (s *scene) awaitDatabase(want *node) {
	s.Helper()
	s.eventually(func() error {
		if n := s.nodeOf("db-0"); n != want {
			return fmt.Errorf("the pod is on %s", n.name)
		}
		return nil
	})
}
