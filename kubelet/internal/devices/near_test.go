package devices_test

import (
	"errors"
	"fmt"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/driver/device/server"
	"berth.io/berth/kubelet/internal/devices"
)

func TestAPinnedPodGetsDevicesNearItsNodes(t *testing.T) {
	n := newNode(t)
	n.plug(server.Config{Resource: disk}, "a@0", "b@0", "c@1", "d@1", "e@1", "f")
	first, second := newPod("first", wants("c", disk, 2)), newPod("second", wants("c", disk, 3))
	check(t, n.Allocate(t.Context(), first, devices.Near{Nodes: []int{1}, Only: true}))
	n.assertHolds("first", "c", "c", "d")
	for pod, want := range map[*corev1.Pod]string{first: "2 [[1] [1]]", second: "3 [[0] [0] [1] []]"} {
		hardware, err := n.Hardware(pod)
		check(t, err)
		if got := fmt.Sprint(hardware[0].Count, hardware[0].Places); got != want {
			t.Errorf("%s could have %s, want %s", pod.UID, got, want)
		}
	}

	err := n.Allocate(t.Context(), second, devices.Near{Nodes: []int{1}, Only: true})
	if !errors.Is(err, devices.ErrShortage) {
		t.Errorf("got %v, want a shortage", err)
	}
	check(t, n.Allocate(t.Context(), second, devices.Near{Nodes: []int{1}}))
	if got := n.ids("second", "c"); len(got) != 3 {
		t.Errorf("it has %v, want three from anywhere", got)
	}
	if _, err := n.Hardware(newPod("third", wants("c", disk, 2))); err == nil {
		t.Error("a third pod could have two of the one that is left")
	}
}
