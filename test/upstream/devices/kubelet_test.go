// Package devices_test meets berth's device plugins, checkpoint and PodResources
// code with upstream's. It uses upstream's kubelet only as libraries, which
// touch no cgroup and no kernel setting.
package devices_test

import (
	"fmt"
	"slices"
	"sync"
	"testing"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/klog/v2"
	"k8s.io/kubernetes/pkg/kubelet/cm/containermap"
	"k8s.io/kubernetes/pkg/kubelet/cm/devicemanager"
	"k8s.io/kubernetes/pkg/kubelet/cm/topologymanager"
	"k8s.io/kubernetes/pkg/kubelet/config"
	"k8s.io/kubernetes/pkg/kubelet/lifecycle"

	"berth.io/berth/internal/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m) }

// quiet discards what it is given.
var quiet klog.Logger

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// stockPaths gives the test an empty /var/lib, since upstream's paths are constants.
func stockPaths(t *testing.T) {
	check(t, unix.Mount("tmpfs", "/var/lib", "tmpfs", 0, ""))
	t.Cleanup(func() { check(t, unix.Unmount("/var/lib", unix.MNT_DETACH)) })
}

// kubelet is upstream's device manager, and the pods that it believes active.
type kubelet struct {
	*devicemanager.ManagerImpl
	t    *testing.T
	stop func()

	mu   sync.Mutex
	pods []*corev1.Pod
}

// startKubelet must follow stockPaths.
func startKubelet(t *testing.T, pods ...*corev1.Pod) *kubelet {
	manager, err := devicemanager.NewManagerImpl(quiet, nil, topologymanager.NewFakeManager(quiet))
	check(t, err)
	k := &kubelet{ManagerImpl: manager, t: t, pods: pods}
	ready := config.NewSourcesReady(func(sets.Set[string]) bool { return true })
	check(t, manager.Start(quiet, k.GetActivePods, ready, containermap.NewContainerMap(), sets.New[string]()))
	k.stop = sync.OnceFunc(func() { check(t, manager.Stop(quiet)) })
	t.Cleanup(k.stop)
	return k
}

func (k *kubelet) restart() *kubelet {
	k.stop()
	return startKubelet(k.t, k.GetActivePods()...)
}

func (k *kubelet) GetActivePods() []*corev1.Pod {
	k.mu.Lock()
	defer k.mu.Unlock()
	return slices.Clone(k.pods)
}

func (k *kubelet) await(name string, healthy int) {
	k.t.Helper()
	testbed.Eventually(k.t, func() error {
		if got := len(k.GetAllocatableDevices(quiet)[name]); got != healthy {
			return fmt.Errorf("%s has %d healthy devices, want %d", name, got, healthy)
		}
		return nil
	})
}

// admit makes the pod active, unless it cannot have its devices.
func (k *kubelet) admit(pod *corev1.Pod) error {
	k.remove(pod)
	k.mu.Lock()
	k.pods = append(k.pods, pod)
	k.mu.Unlock()
	for _, c := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		if err := k.Allocate(klog.NewContext(k.t.Context(), quiet), pod, &c, lifecycle.AddOperation); err != nil {
			k.remove(pod)
			return err
		}
	}
	return nil
}

func (k *kubelet) remove(pod *corev1.Pod) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.pods = slices.DeleteFunc(k.pods, func(other *corev1.Pod) bool { return other.UID == pod.UID })
}

// start does what precedes each start of the pod's app container.
func (k *kubelet) start(pod *corev1.Pod) (*devicemanager.DeviceRunContainerOptions, error) {
	return k.GetDeviceRunContainerOptions(klog.NewContext(k.t.Context(), quiet), pod, &pod.Spec.Containers[0])
}

func (k *kubelet) ids(pod *corev1.Pod, name string) []string {
	return sets.List(sets.KeySet(k.GetDevices(string(pod.UID), "app")[name]))
}

// newPod has one container, "app". Its UID is its name.
func newPod(name, resourceName string, count int64) *corev1.Pod {
	pod := new(corev1.Pod)
	pod.Namespace, pod.Name, pod.UID = "default", name, types.UID(name)
	pod.Spec.Containers = []corev1.Container{{Name: "app", Resources: corev1.ResourceRequirements{
		Limits: corev1.ResourceList{corev1.ResourceName(resourceName): *resource.NewQuantity(count, resource.DecimalSI)},
	}}}
	return pod
}
