package devices_test

import (
	"os"
	"slices"
	"testing"

	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"berth.io/berth/deviceplugin"
	"berth.io/berth/internal/host/kubeletdir/checkpoint"
)

func TestUpstreamHonoursBerthsCheckpoint(t *testing.T) {
	stockPaths(t)
	check(t, os.MkdirAll(pluginapi.DevicePluginPath, 0o750))
	response := &pluginapi.ContainerAllocateResponse{Envs: map[string]string{"FROM": "berth"}}
	check(t, checkpoint.Write(pluginapi.DevicePluginPath, []checkpoint.Grant{
		{Pod: "p", Container: "app", Resource: fuse, Response: response, Devices: checkpoint.DevicesPerNUMA{0: {"fuse-0"}, 1: {"fuse-0", "fuse-2"}}},
		{Pod: "q", Container: "app", Resource: fuse, Response: response, Devices: checkpoint.DevicesPerNUMA{checkpoint.NoNUMANode: {"fuse-3"}}},
	}))
	pod := newPod("p", fuse, 2)
	k := startKubelet(t, pod, newPod("q", fuse, 1))
	serve(t, deviceplugin.NewFuseDevicePlugin(4))
	k.await(fuse, 4)
	options, err := k.start(pod)
	check(t, err)
	if len(options.Envs) != 1 || options.Envs[0].Value != "berth" {
		t.Errorf("upstream replays %+v", options)
	}
	next := newPod("r", fuse, 1)
	check(t, k.admit(next))
	if got := k.ids(next, fuse); !slices.Equal(got, []string{"fuse-1"}) {
		t.Errorf("the next pod got %v", got)
	}
}

func TestBerthReadsUpstreamsCheckpoint(t *testing.T) {
	stockPaths(t)
	k := startKubelet(t)
	serve(t, deviceplugin.NewFuseDevicePlugin(4))
	k.await(fuse, 4)
	pod := newPod("p", fuse, 2)
	pod.Spec.InitContainers = append(pod.Spec.InitContainers, pod.Spec.Containers[0])
	pod.Spec.InitContainers[0].Name = "init"
	check(t, k.admit(pod))
	grants, err := checkpoint.Read(pluginapi.DevicePluginPath)
	check(t, err)
	var containers []string
	for _, g := range grants {
		containers = append(containers, g.Container)
		if g.Pod != "p" || g.Resource != fuse || !slices.Equal(g.Devices.IDs(), k.ids(pod, fuse)) || g.Response.Devices[0].HostPath != "/dev/fuse" {
			t.Errorf("read %+v", g)
		}
	}
	if slices.Sort(containers); !slices.Equal(containers, []string{"app", "init"}) {
		t.Errorf("read grants for %v", containers)
	}
}
