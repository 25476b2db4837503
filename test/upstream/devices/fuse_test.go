package devices_test

import (
	"context"
	"slices"
	"testing"

	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"berth.io/berth/deviceplugin"
	"berth.io/berth/internal/driver/device/generic"
)

const fuse = "berth.io/fuse"

func serve(t *testing.T, plugin deviceplugin.DevicePlugin) deviceplugin.DevicePlugin {
	t.Helper()
	check(t, plugin.Serve())
	t.Cleanup(func() { check(t, plugin.Stop()) })
	return plugin
}

func TestUpstreamKeepsGrantingFuseAcrossRestartsOfEitherSide(t *testing.T) {
	stockPaths(t)
	plugin := serve(t, deviceplugin.NewFuseDevicePlugin(3))
	k := startKubelet(t)
	k.await(fuse, 3)
	pod := newPod("p", fuse, 2)
	check(t, k.admit(pod))
	held := k.ids(pod, fuse)
	for round := range 10 {
		if round%2 == 0 {
			k = k.restart()
		} else {
			check(t, plugin.Stop())
			k.await(fuse, 0)
			plugin = serve(t, deviceplugin.NewFuseDevicePlugin(3))
		}
		k.await(fuse, 3)
		check(t, k.admit(pod))
		options, err := k.start(pod)
		check(t, err)
		if d := options.Devices; len(d) != 1 || d[0].PathOnHost != "/dev/fuse" || d[0].PathInContainer != "/dev/fuse" {
			t.Fatalf("round %d: the container gets %+v", round, d)
		}
		if now := k.ids(pod, fuse); len(now) != 2 || !slices.Equal(now, held) {
			t.Fatalf("round %d: the pod holds %v, and held %v", round, now, held)
		}
		if k.admit(newPod("q", fuse, 2)) == nil {
			t.Fatalf("round %d: four of three devices were granted", round)
		}
	}
}

func TestUpstreamGrantsFuseAgainAfterARepeatedRegistration(t *testing.T) {
	stockPaths(t)
	k := startKubelet(t)
	plugin := serve(t, deviceplugin.NewFuseDevicePlugin(3))
	k.await(fuse, 3)
	if plugin.(*deviceplugin.FuseDevicePlugin).Register(pluginapi.KubeletSocket, fuse) == nil {
		t.Fatal("upstream accepts a repeated registration, so this test proves nothing")
	}
	check(t, plugin.Stop())
	serve(t, deviceplugin.NewFuseDevicePlugin(4))
	k.await(fuse, 4)
	check(t, k.admit(newPod("p", fuse, 4)))
}

func TestUpstreamGrantsADeviceByPath(t *testing.T) {
	stockPaths(t)
	k := startKubelet(t)
	// The longest name must still give a socket that upstream can dial.
	const name = "a-name-of-sixty-three-characters-which-is-the-most-there-may-be"
	set, err := generic.New(generic.Options{Source: generic.Source{Devices: []string{
		"{name: " + name + ", groups: [{paths: [{path: /dev/zero, mountPath: /dev/thing}]}]}",
	}}})
	check(t, err)
	ctx, cancel := context.WithCancel(t.Context())
	ran := make(chan error)
	go func() { ran <- set.Run(ctx) }()
	defer func() { cancel(); check(t, <-ran) }()

	pod := newPod("p", "squat.ai/"+name, 1)
	k.await("squat.ai/"+name, 1)
	check(t, k.admit(pod))
	options, err := k.start(pod)
	check(t, err)
	if d := options.Devices; len(d) != 1 || d[0].PathOnHost != "/dev/zero" || d[0].PathInContainer != "/dev/thing" {
		t.Errorf("the container gets %+v", d)
	}
}
