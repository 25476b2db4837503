package devices_test

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/deviceplugin"
	"berth.io/berth/internal/node/agent"
	"berth.io/berth/internal/storage"
	"berth.io/berth/internal/testbed"
)

const (
	raw      = "disk.berth.io/raw"
	diskSize = 4 << 20
)

func podDirectory(pod *corev1.Pod) string { return "/var/lib/kubelet/pods/" + string(pod.UID) }

// run admits and starts a pod, and returns its disks in the order of BERTH_DISKS.
func (k *kubelet) run(pod *corev1.Pod, disks []*testbed.Disk) (got []*testbed.Disk) {
	k.t.Helper()
	testbed.Eventually(k.t, func() error { return k.admit(pod) })
	check(k.t, os.MkdirAll(podDirectory(pod), 0o750))
	testbed.Eventually(k.t, func() error { _, err := k.start(pod); return err })
	options, err := k.start(pod)
	check(k.t, err)
	hostPaths := map[string]string{}
	for _, d := range options.Devices {
		hostPaths[d.PathInContainer], err = filepath.EvalSymlinks(d.PathOnHost)
		check(k.t, err)
	}
	for _, env := range options.Envs {
		if env.Name != "BERTH_DISKS" {
			continue
		}
		for path := range strings.SplitSeq(env.Value, ",") {
			i := slices.IndexFunc(disks, func(d *testbed.Disk) bool { return d.Path == hostPaths[path] })
			if i < 0 {
				k.t.Fatalf("%s is none of the Pool's disks: %+v", path, options)
			}
			got = append(got, disks[i])
		}
	}
	return got
}

func assertHold(t *testing.T, want []byte, disks ...*testbed.Disk) {
	t.Helper()
	for _, d := range disks {
		if got, err := os.ReadFile(d.File); err != nil || !bytes.Equal(got, want) {
			t.Fatalf("%s does not hold %q…: %v", d.Path, want[:4], err)
		}
	}
}

func TestUpstreamGivesDisksToOnePodAfterAnother(t *testing.T) {
	stockPaths(t)
	disks := []*testbed.Disk{testbed.NewDisk(t, diskSize), testbed.NewDisk(t, diskSize), testbed.NewDisk(t, diskSize)}
	plugin, err := deviceplugin.NewBlockDevicePlugin(deviceplugin.WithPool(v1alpha1.Pool{
		ObjectMeta: metav1.ObjectMeta{Name: "raw"},
		Spec: v1alpha1.PoolSpec{
			Disks: &v1alpha1.DiskSelector{Paths: []string{disks[0].Link(), disks[1].Link(), disks[2].Link()}},
			Whole: &v1alpha1.WholePool{Via: []v1alpha1.Door{v1alpha1.DoorDevicePlugin}, AfterUse: v1alpha1.AfterUseWipe},
		},
	}))
	check(t, err)
	serve(t, plugin)
	k := startKubelet(t)
	k.await(raw, 3)
	first := newPod("first", raw, 2)
	first.Spec.InitContainers = newPod("", raw, 1).Spec.Containers
	first.Spec.InitContainers[0].Name = "init"
	held := k.run(first, disks)
	if len(held) != 2 || held[0] == held[1] {
		t.Fatalf("the pod got %v", held)
	}
	data := bytes.Repeat([]byte("data"), diskSize/4)
	for _, d := range held {
		// Closing flushes nothing, since the guard keeps the disk open.
		device, err := os.OpenFile(d.Path, os.O_WRONLY|os.O_SYNC, 0)
		check(t, err)
		_, err = device.Write(data)
		check(t, errors.Join(err, device.Close()))
	}

	// Both restart, and the plugin finds its Pool under the default root.
	check(t, plugin.Stop())
	k = k.restart()
	plugin, err = deviceplugin.NewBlockDevicePlugin()
	check(t, err)
	serve(t, plugin)
	k.await(raw, 3)
	if again := k.run(first, disks); !slices.Equal(again, held) {
		t.Fatalf("the pod had %v, and now has %v", held, again)
	}
	assertHold(t, data, held...)
	listed, err := k.servePodResources().Get(t.Context(), "default", "first")
	if err != nil || !slices.Equal(idsIn(listed.Containers[0].Devices), k.ids(first, raw)) {
		t.Errorf("PodResources gives %v, %v", listed, err)
	}

	// Upstream counts the disks as free while the pod's directory is still there.
	k.remove(first)
	spare := newPod("spare", raw, 1)
	if got := k.run(spare, disks); slices.Contains(held, got[0]) {
		t.Error("a pod was given a busy disk while one was ready")
	}
	assertHold(t, data, held...)
	check(t, os.Remove(podDirectory(first)))
	assertHold(t, make([]byte, diskSize), k.run(newPod("second", raw, 2), disks)...)

	check(t, plugin.Stop())
	if findings, err := agent.Check(t.Context(), storage.DefaultRoot); err != nil || len(findings) > 0 {
		t.Errorf("check: %v, %v", findings, err)
	}
}
