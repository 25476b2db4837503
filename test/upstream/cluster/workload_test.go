package cluster_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
)

type claimEdit func(*corev1.PersistentVolumeClaim)

func ofClass(name string) claimEdit {
	return func(claim *corev1.PersistentVolumeClaim) { claim.Spec.StorageClassName = &name }
}

func raw(claim *corev1.PersistentVolumeClaim) {
	claim.Spec.VolumeMode = new(corev1.PersistentVolumeBlock)
}

// marked names the claim's node, as a scheduler does.
func marked(n *node) claimEdit {
	return func(claim *corev1.PersistentVolumeClaim) {
		claim.Annotations = map[string]string{"volume.kubernetes.io/selected-node": n.name}
	}
}

func (s *scene) claimTemplate(name, size string, edits ...claimEdit) *corev1.PersistentVolumeClaim {
	claim := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Namespace: s.name, Name: name}, Spec: corev1.PersistentVolumeClaimSpec{
		StorageClassName: &s.name, AccessModes: []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce},
		Resources: corev1.VolumeResourceRequirements{Requests: corev1.ResourceList{corev1.ResourceStorage: resource.MustParse(size)}},
	}}
	for _, edit := range edits {
		edit(claim)
	}
	return claim
}

func (s *scene) claim(name, size string, edits ...claimEdit) *corev1.PersistentVolumeClaim {
	return must(s.api.Claims.Create(s.ctx, s.claimTemplate(name, size, edits...)))
}

func (s *scene) podTemplate(name string, claims ...string) *corev1.Pod {
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: s.name, Name: name}, Spec: corev1.PodSpec{
		Containers: []corev1.Container{{Name: "app", Image: "app"}}, TerminationGracePeriodSeconds: new(int64(0)),
	}}
	for _, claim := range claims {
		pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{
			Name: claim, VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim}},
		})
	}
	return pod
}

func (s *scene) pod(name string, claims ...string) *corev1.Pod {
	return must(s.api.Pods.Create(s.ctx, s.podTemplate(name, claims...)))
}

// statefulSet makes the pods db-0, db-1 and so on, with the claims data-db-0 and so on.
func (s *scene) statefulSet(replicas int32, size string) {
	labels := map[string]string{"app": "db"}
	must(s.admin.AppsV1().StatefulSets(s.name).Create(s.ctx, &appsv1.StatefulSet{ObjectMeta: metav1.ObjectMeta{Name: "db"}, Spec: appsv1.StatefulSetSpec{
		Replicas: &replicas, PodManagementPolicy: appsv1.ParallelPodManagement, Selector: &metav1.LabelSelector{MatchLabels: labels},
		Template:             corev1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: labels}, Spec: s.podTemplate("").Spec},
		VolumeClaimTemplates: []corev1.PersistentVolumeClaim{*s.claimTemplate("data", size)},
	}}, metav1.CreateOptions{}))
}

// nodeOf waits for a pod to be given a node.
func (s *scene) nodeOf(pod string) (n *node) {
	s.Helper()
	s.eventually(func() error {
		object, err := s.api.Pods.In(s.name).Get(s.ctx, pod)
		if err != nil {
			return err
		}
		i := slices.IndexFunc(s.nodes, func(n *node) bool { return n.name == object.Spec.NodeName })
		if i < 0 {
			return fmt.Errorf("%s has no node: %+v", pod, object.Status.Conditions)
		}
		n = s.nodes[i]
		return nil
	})
	return n
}

// volume is a claim's volume, as a kubelet knows it.
type volume struct {
	*scene
	persistent *corev1.PersistentVolume
	node       *node
	handle     string
}

// bound waits for a claim to be bound.
func (s *scene) bound(claim string) volume {
	s.Helper()
	v := volume{scene: s}
	s.eventually(func() error {
		object, err := s.api.Claims.In(s.name).Get(s.ctx, claim)
		if err == nil && (object.Status.Phase != corev1.ClaimBound || object.DeletionTimestamp != nil) {
			return fmt.Errorf("claim %s is %s", claim, object.Status.Phase)
		} else if err == nil {
			v.persistent, err = s.api.PersistentVolumes.Get(s.ctx, object.Spec.VolumeName)
		}
		return err
	})
	id := v.persistent.Spec.NodeAffinity.Required.NodeSelectorTerms[0].MatchExpressions[0].Values[0]
	v.node, v.handle = s.nodes[slices.IndexFunc(s.nodes, func(n *node) bool { return n.id == id })], v.persistent.Spec.CSI.VolumeHandle
	return v
}

func (v volume) object() *v1alpha1.Volume { return must(v.api.Volumes.Get(v.ctx, v.handle)) }

// use stages and publishes the volume, as a kubelet does, while do has its data file open.
func (v volume) use(do func(*os.File)) {
	v.Helper()
	staging, target := filepath.Join(v.node.dir, "staging"), filepath.Join(v.node.dir, "target")
	capability, data := &spec.VolumeCapability{
		AccessMode: &spec.VolumeCapability_AccessMode{Mode: spec.VolumeCapability_AccessMode_SINGLE_NODE_MULTI_WRITER},
		AccessType: &spec.VolumeCapability_Mount{Mount: &spec.VolumeCapability_MountVolume{FsType: v.persistent.Spec.CSI.FSType}},
	}, filepath.Join(target, "data")
	if *v.persistent.Spec.VolumeMode == corev1.PersistentVolumeBlock {
		capability.AccessType, data = &spec.VolumeCapability_Block{Block: &spec.VolumeCapability_BlockVolume{}}, target
	}
	v.check(os.MkdirAll(staging, 0o750))
	_, err := v.node.NodeStageVolume(v.ctx, &spec.NodeStageVolumeRequest{VolumeId: v.handle, StagingTargetPath: staging, VolumeCapability: capability}, grpc.WaitForReady(true))
	v.check(err)
	defer func() {
		must(v.node.NodeUnpublishVolume(v.ctx, &spec.NodeUnpublishVolumeRequest{VolumeId: v.handle, TargetPath: target}))
		must(v.node.NodeUnstageVolume(v.ctx, &spec.NodeUnstageVolumeRequest{VolumeId: v.handle, StagingTargetPath: staging}))
		v.check(os.RemoveAll(staging))
	}()
	publish := &spec.NodePublishVolumeRequest{VolumeId: v.handle, StagingTargetPath: staging, TargetPath: target, VolumeCapability: capability}
	if driver := must(v.api.CSIDrivers.Find(v.ctx, v1alpha1.CSIDriverName)); driver != nil && *driver.Spec.PodInfoOnMount {
		publish.VolumeContext = map[string]string{"csi.storage.k8s.io/pod.namespace": v.persistent.Spec.ClaimRef.Namespace}
	}
	_, err = v.node.NodePublishVolume(v.ctx, publish)
	v.check(err)
	file := must(os.OpenFile(data, os.O_RDWR|os.O_CREATE, 0o600))
	defer file.Close()
	do(file)
}

// dataOffset is beyond the first MiB, which a probe would find written.
const dataOffset = 2 << 20

func (v volume) write(text string) volume {
	v.Helper()
	v.use(func(file *os.File) {
		must(file.WriteAt([]byte(text), dataOffset))
		v.check(file.Sync())
	})
	return v
}

func (v volume) wantData(want string) {
	v.Helper()
	v.use(func(file *os.File) {
		got := make([]byte, len(want))
		if _, err := file.ReadAt(got, dataOffset); err != nil || string(got) != want {
			v.Errorf("volume %s holds %q (%v), want %q", v.handle, got, err, want)
		}
	})
}

func (v volume) awaitPhase(want v1alpha1.VolumePhase) {
	v.Helper()
	v.eventually(func() error {
		if status := v.object().Status; status.Phase != want {
			return fmt.Errorf("the status is %+v, want %s", status, want)
		}
		return nil
	})
}

// erase asks for the volume to be erased, for a scene that has left it with no claim.
func (v volume) erase() {
	v.Helper()
	v.eventually(func() error {
		object := v.object()
		object.Spec.Erase = true
		_, err := v.api.Volumes.Update(v.ctx, object)
		return err
	})
}
