package devices_test

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"k8s.io/apimachinery/pkg/types"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"berth.io/berth/internal/driver/device/server"
	"berth.io/berth/internal/host/kubeletdir/checkpoint"
	"berth.io/berth/kubelet/internal/devices"
)

func assertShort(t *testing.T, err error, wanted, free int) {
	t.Helper()
	if !errors.Is(err, devices.ErrShortage) || !strings.Contains(err.Error(), fmt.Sprintf("(wants %d, %d free)", wanted, free)) {
		t.Fatalf("got %v, want a shortage of %d with %d free", err, wanted, free)
	}
}

func assertNoPlugin(t *testing.T, err error) {
	t.Helper()
	if !errors.Is(err, devices.ErrNoPlugin) {
		t.Fatalf("got %v, want ErrNoPlugin", err)
	}
}

func TestAPodGetsAllOfItsDevicesOrNone(t *testing.T) {
	n := newNode(t)
	n.plug(server.Config{Resource: disk}, "a", "b", "c")
	assertShort(t, n.allocate(newPod("p", wants("one", disk, 2), wants("two", disk, 2))), 4, 3)
	both := newPod("p", wants("one", disk, 3), wants("two", gpu, 1))
	assertNoPlugin(t, n.allocate(both))
	n.plug(server.Config{Resource: gpu, Allocate: func(context.Context, []string) (*pluginapi.ContainerAllocateResponse, error) {
		return nil, errors.New("on fire")
	}}, "g")
	if err := n.allocate(both); err == nil {
		t.Fatal("a refusal was ignored")
	}
	check(t, n.allocate(newPod("q", wants("app", disk, 3))))
	if pods := n.Pods(); !slices.Equal(pods, []types.UID{"q"}) {
		t.Errorf("holders are %v", pods)
	}
}

func TestAllocateRepeatsAndReleaseFrees(t *testing.T) {
	n := newNode(t)
	var calls atomic.Int32
	n.plug(server.Config{Resource: disk, Allocate: func(context.Context, []string) (*pluginapi.ContainerAllocateResponse, error) {
		calls.Add(1)
		return new(pluginapi.ContainerAllocateResponse), nil
	}}, "a", "b")
	var all sync.WaitGroup
	for range 8 {
		all.Go(func() {
			if err := n.allocate(newPod("p", wants("app", disk, 1))); err != nil {
				t.Error(err)
			}
		})
	}
	all.Wait()
	if calls.Load() != 1 {
		t.Errorf("the plugin was asked %d times", calls.Load())
	}
	if err := n.allocate(newPod("p", wants("app", disk, 2))); err == nil {
		t.Error("a changed limit passed for the old one")
	}
	next := newPod("q", wants("app", disk, 2))
	assertShort(t, n.allocate(next), 2, 1)
	check(t, errors.Join(n.Release("p"), n.Release("p")))
	check(t, n.allocate(next))
}

func TestPodsWithoutDevicesWriteNothing(t *testing.T) {
	n := newNode(t)
	check(t, n.allocate(newPod("p", wants("app", disk, 0), wants("other", "hugepages-2Mi", 1))))
	check(t, n.Release("p"))
	if _, err := checkpoint.Read(n.dir); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("got %v", err)
	}
}

func TestInitContainersShareDevicesOnlyWithinTheirPod(t *testing.T) {
	n := newNode(t)
	n.plug(server.Config{Resource: disk}, "a", "b", "c", "d", "e")
	check(t, n.allocate(newPod("p",
		wants("init1", disk, 2), wants("side", disk, 1), wants("init2", disk, 3), wants("app1", disk, 1), wants("app2", disk, 1))))
	n.assertHolds("p", "init1", "a", "b")
	n.assertHolds("p", "side", "a")
	n.assertHolds("p", "init2", "b", "c", "d")
	n.assertHolds("p", "app1", "b")
	n.assertHolds("p", "app2", "c")
	assertShort(t, n.allocate(newPod("q", wants("init", disk, 2), wants("app", disk, 1))), 2, 1)
}

func TestDevicesComeFromTheTightestNUMANode(t *testing.T) {
	n := newNode(t)
	n.plug(server.Config{Resource: disk}, "a@0", "b@1", "c@2", "d@1", "e@2", "f@1", "g@34")
	check(t, n.allocate(newPod("p", wants("two", disk, 2), wants("four", disk, 4), wants("last", disk, 1))))
	n.assertHolds("p", "two", "c", "e")
	n.assertHolds("p", "four", "a", "b", "d", "f")
	last := n.ContainerDevices("p", "last")
	if len(last) != 1 || last[0].ResourceName != disk || len(last[0].Topology.GetNodes()) != 2 {
		t.Errorf("a device on two nodes is reported as %v", last)
	}
	if all := n.Allocatable(); len(all) != 4 {
		t.Errorf("want held devices too, by topology; got %v", all)
	}
}

func TestAPluginsPreferenceCountsOnlyForFreeDevices(t *testing.T) {
	n := newNode(t)
	n.plug(server.Config{Resource: disk, Prefer: func(_, _ []string, _ int) []string {
		return []string{"unknown", "d", "d", "c"}
	}}, "a", "b", "c", "d")
	check(t, n.allocate(newPod("p", wants("app", disk, 1))))
	n.assertHolds("p", "app", "d")
	check(t, n.allocate(newPod("q", wants("app", disk, 2))))
	n.assertHolds("q", "app", "a", "c")
}

func TestRacingPodsNeverShareADevice(t *testing.T) {
	n := newNode(t)
	var specs []string
	for i := range 20 {
		specs = append(specs, fmt.Sprint(i))
	}
	n.plug(server.Config{Resource: disk, Prefer: func(available, _ []string, size int) []string { return available[:size] }}, specs...)
	var all sync.WaitGroup
	for i := range 30 {
		all.Go(func() {
			err := n.allocate(newPod(types.UID(fmt.Sprint(i)), wants("one", disk, 1), wants("two", disk, 1)))
			if err != nil && !errors.Is(err, devices.ErrShortage) {
				t.Error(err)
			}
		})
	}
	all.Wait()
	grants, err := checkpoint.Read(n.dir)
	check(t, err)
	var held []string
	for _, g := range grants {
		held = append(held, g.Devices.IDs()...)
	}
	slices.Sort(held)
	slices.Sort(specs)
	if !slices.Equal(held, specs) || len(n.Pods()) != 10 {
		t.Errorf("%d pods hold %v", len(n.Pods()), held)
	}
}

func TestAFailedWriteChangesNoGrant(t *testing.T) {
	n := newNode(t)
	n.plug(server.Config{Resource: disk}, "a", "b")
	check(t, n.allocate(newPod("p", wants("app", disk, 1))))
	path := filepath.Join(n.dir, checkpoint.FileName)
	check(t, errors.Join(os.Remove(path), os.Mkdir(path, 0o700)))
	next := newPod("q", wants("app", disk, 1))
	if n.allocate(next) == nil || n.Release("p") == nil {
		t.Fatal("a change that was not recorded succeeded")
	}
	check(t, os.Remove(path))
	check(t, n.allocate(next))
	n.assertHolds("p", "app", "a")
	n.assertHolds("q", "app", "b")
}
