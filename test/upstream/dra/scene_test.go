package dra_test

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"
	"sigs.k8s.io/yaml"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/allocator"
	"berth.io/berth/internal/testbed"
)

// scene has a namespace of its own, and begins and ends with every disk blank and published.
type scene struct {
	*testing.T
	*cluster
	ctx       context.Context
	namespace string
}

func newScene(t *testing.T, c *cluster) *scene {
	s := &scene{T: t, cluster: c, ctx: klog.NewContext(context.Background(), klog.Logger{})}
	s.namespace = must(c.admin.CoreV1().Namespaces().Create(s.ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{GenerateName: "scene-"}}, metav1.CreateOptions{})).Name
	s.eventually(func() error {
		return second(c.admin.CoreV1().ServiceAccounts(s.namespace).Get(s.ctx, "default", metav1.GetOptions{}))
	})
	s.awaitAllFree()
	t.Cleanup(func() {
		if !t.Failed() {
			s.clear()
		}
	})
	return s
}

func (s *scene) check(err error) {
	s.Helper()
	if err != nil {
		s.Fatal(err)
	}
}

func (s *scene) eventually(check func() error) { s.Helper(); testbed.Eventually(s.T, check) }

func (s *scene) clear() {
	s.Helper()
	for _, pod := range must(s.api.Pods.In(s.namespace).List(s.ctx)) {
		s.remove(pod)
	}
	for _, claim := range must(s.api.ResourceClaims.In(s.namespace).List(s.ctx)) {
		s.check(s.api.ResourceClaims.Delete(s.ctx, claim))
	}
	s.eventually(func() error {
		left := must(s.api.ResourceClaims.In(s.namespace).List(s.ctx))
		return want(len(left) == 0, "these claims are stuck: %v", left)
	})
	s.awaitAllFree()
}

func (s *scene) awaitAllFree() {
	s.Helper()
	s.eventually(func() error {
		storage, err := s.api.NodeStorages.Get(s.ctx, nodeName)
		if err != nil {
			return err
		}
		free := 0
		for _, pool := range storage.Status.Pools {
			free += len(pool.Disks)
		}
		return want(free == len(s.disks) && len(s.published()) == free, "%d disks are published, and the node says %+v", len(s.published()), storage.Status.Disks)
	})
	for _, disk := range s.disks {
		if len(bytes.Trim(must(os.ReadFile(disk.File)), "\x00")) > 0 {
			s.Errorf("%s is free, and not all zeros", disk.Path)
		}
	}
}

func (s *scene) published() (devices []resourceapi.Device) {
	for _, slice := range must(s.api.ResourceSlices.List(s.ctx)) {
		devices = append(devices, slice.Spec.Devices...)
	}
	return devices
}

func nameOf(disk *testbed.Disk) string { return model.DiskID("loop:" + disk.File).Short() }

const (
	anyDisk   = `requests: [{name: disk, exactly: {deviceClassName: disk.berth.io}}]`
	largeDisk = `requests: [{name: disk, exactly: {deviceClassName: disk.berth.io,
  selectors: [{cel: {expression: 'device.capacity["dra.berth.io"].size.compareTo(quantity("20Mi")) > 0'}}]}}]`
)

func with(parameters string) string {
	return fmt.Sprintf(`, config: [{opaque: {driver: dra.berth.io, parameters: {apiVersion: berth.io/v1alpha1, kind: DeviceParameters, %s}}}]`, parameters)
}

func immediate(claim *resourceapi.ResourceClaim) {
	claim.Annotations = map[string]string{v1alpha1.AllocateAnnotation: v1alpha1.AllocateImmediately}
}

func (s *scene) claim(name, devices string, edits ...func(*resourceapi.ResourceClaim)) *resourceapi.ResourceClaim {
	claim := &resourceapi.ResourceClaim{ObjectMeta: metav1.ObjectMeta{Namespace: s.namespace, Name: name}}
	s.check(yaml.UnmarshalStrict([]byte("{"+devices+"}"), &claim.Spec.Devices))
	for _, edit := range edits {
		edit(claim)
	}
	return must(s.api.ResourceClaims.Create(s.ctx, claim))
}

func (s *scene) read(claim string) *resourceapi.ResourceClaim {
	return must(s.api.ResourceClaim(s.ctx, s.namespace, claim))
}

func (s *scene) devicesOf(claim string) (names []string) {
	for _, result := range allocator.Results(s.read(claim)) {
		names = append(names, result.Device)
	}
	return names
}

// awaitDistinct waits until each claim has devices that no other has.
func (s *scene) awaitDistinct(claims ...string) {
	s.Helper()
	s.eventually(func() error {
		var all []string
		for _, claim := range claims {
			devices := s.devicesOf(claim)
			if len(devices) == 0 || slices.Contains(all, devices[0]) {
				return fmt.Errorf("claim %s has %q, and those before it %q", claim, devices, all)
			}
			all = append(all, devices...)
		}
		return nil
	})
}

func onTheNode(pod *corev1.Pod) { pod.Spec.NodeName = nodeName }

// pod makes one that uses the claim of its own name.
func (s *scene) pod(name string, edits ...func(*corev1.Pod)) *corev1.Pod {
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: s.namespace, Name: name}, Spec: corev1.PodSpec{
		ResourceClaims: []corev1.PodResourceClaim{{Name: "it", ResourceClaimName: &name}}, TerminationGracePeriodSeconds: new(int64(0)),
		Containers: []corev1.Container{{Name: "app", Image: "app", Resources: corev1.ResourceRequirements{Claims: []corev1.ResourceClaim{{Name: "it"}}}}},
	}}
	for _, edit := range edits {
		edit(pod)
	}
	return must(s.api.Pods.Create(s.ctx, pod))
}

func (s *scene) podDir(pod *corev1.Pod) string {
	return filepath.Join(s.kubeletDir(), "pods", string(pod.UID))
}

// awaitPrepare retries as a kubelet does, until it succeeds or, if one is given, fails for that cause.
func (s *scene) awaitPrepare(pod *corev1.Pod, cause string) {
	s.Helper()
	s.check(os.MkdirAll(s.podDir(pod), 0o750))
	s.eventually(func() error {
		err := s.kubelet.PrepareResources(s.ctx, pod)
		if cause == "" {
			return err
		}
		return want(err != nil && strings.Contains(err.Error(), cause), "preparing gives %v, want %q", err, cause)
	})
}

func (s *scene) remove(pod *corev1.Pod) {
	s.Helper()
	s.eventually(func() error { return s.kubelet.UnprepareResources(s.ctx, pod) })
	s.check(os.RemoveAll(s.podDir(pod)))
	s.check(s.api.Pods.ForceDelete(s.ctx, pod))
}

func (s *scene) awaitEvent(object, text string) {
	s.Helper()
	s.eventually(func() error {
		var messages []string
		for _, event := range must(s.api.Events.In(s.namespace).Where("involvedObject.name", object).List(s.ctx)) {
			messages = append(messages, event.Message)
		}
		return want(strings.Contains(strings.Join(messages, "\n"), text), "%s has the events %q, want %q", object, messages, text)
	})
}

func (s *scene) awaitOutput(text string, args ...string) {
	s.Helper()
	s.eventually(func() error {
		out := s.berth(append(args, "--kubeconfig="+s.kubeconfig)...)
		return want(strings.Contains(out, text), "berth %q lacks %q:\n%s", args, text, out)
	})
}
