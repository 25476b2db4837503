//go:build root

package deviceplugin_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/deviceplugin"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/testbed"
)

func (m *machine) newPlugin(opts ...deviceplugin.Option) (*deviceplugin.BlockDevicePlugin, error) {
	plugin, err := deviceplugin.NewBlockDevicePlugin(append(opts,
		deviceplugin.WithRoot(m.config.Root), deviceplugin.WithPluginDirectory(m.config.PluginDir), deviceplugin.WithLogger(m.config.Log))...)
	if err != nil {
		return nil, err
	}
	m.t.Cleanup(func() { check(m.t, plugin.Stop()) })
	return plugin.(*deviceplugin.BlockDevicePlugin), nil
}

func TestThePluginSaysWhyItHasNothingToOffer(t *testing.T) {
	m := newMachine(t, 1)
	claimsOnly, vague := m.pool("raw", "", m.disks...), m.pool("raw", "", m.disks...)
	claimsOnly.Spec.Whole.Via = nil
	for want, opts := range map[string][]deviceplugin.Option{
		"no Pool under " + m.config.Root + ` has "via: DevicePlugin"`: nil,
		"spec.whole.via: must include DevicePlugin":                   {deviceplugin.WithPool(claimsOnly)},
		"spec.whole.afterUse":                                         {deviceplugin.WithPool(vague)},
	} {
		if _, err := m.newPlugin(opts...); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
	if _, err := os.Stat(m.config.Root); err == nil {
		t.Error("the root was created")
	}
}

func TestThePluginRunsOnItsOwnAndRemembersItsPools(t *testing.T) {
	m := newMachine(t, 2)
	plugin, err := m.newPlugin(deviceplugin.WithPool(m.pool("raw", v1alpha1.AfterUseWipe, m.disks[0])))
	check(t, err)
	check(t, plugin.Serve())
	g := m.mustAdmit("p", 1)
	fill(t, "p", m.start(t, g)...)

	other, err := m.newPlugin(deviceplugin.WithPool(m.pool("other", v1alpha1.AfterUseKeep, m.disks[1])))
	check(t, err)
	if err := other.Serve(); err == nil || !strings.Contains(err.Error(), "in use by another process") {
		t.Fatalf("a second plugin on the root got %v", err)
	}
	check(t, errors.Join(plugin.Stop(), plugin.Stop(), other.Serve(), other.Stop()))
	if n := m.Registrations(); n != 2 {
		t.Errorf("two plugins of one Pool each registered %d times", n)
	}

	both, err := m.newPlugin()
	check(t, err)
	check(t, both.Serve())
	m.Await("disk.berth.io/other", 1, 0)
	assertFull(t, "p", m.start(t, g)...)
}

func TestTheBlockPluginCanBeDrivenByHand(t *testing.T) {
	m := newMachine(t, 2)
	plugin, err := m.newPlugin(deviceplugin.WithPool(m.pool("mine", v1alpha1.AfterUseWipe, m.disks...)))
	check(t, err)
	endpoint := filepath.Join(m.config.PluginDir, "kubelet.sock")
	if err := plugin.Register(endpoint, raw); err == nil {
		t.Error("a plugin that is not listening registered")
	}
	check(t, plugin.Start())
	check(t, plugin.Register(endpoint, raw))
	direct, err := plugin.GetDevicePluginOptions(t.Context(), nil)
	check(t, err)
	served, err := m.Client(raw).GetDevicePluginOptions(t.Context(), new(pluginapi.Empty))
	if err != nil || served.String() != direct.String() {
		t.Errorf("the socket answers %v, %v, and the method %v", served, err, direct)
	}
	ids := m.Await(raw, 2, 0)
	g := m.mustAdmit("p", 1)
	m.start(t, g)
	_, err = plugin.PreStartContainer(t.Context(), &pluginapi.PreStartContainerRequest{DevicesIds: ids[:1]})
	check(t, err)
	preferred, err := plugin.GetPreferredAllocation(t.Context(), &pluginapi.PreferredAllocationRequest{
		ContainerRequests: []*pluginapi.ContainerPreferredAllocationRequest{{AvailableDeviceIDs: ids, AllocationSize: 1}},
	})
	if err != nil || !slices.Equal(preferred.ContainerResponses[0].DeviceIDs, ids[1:]) {
		t.Errorf("preferred %v, %v to the disk that no pod has", preferred, err)
	}
	got, err := plugin.Allocate(t.Context(), &pluginapi.AllocateRequest{ContainerRequests: []*pluginapi.ContainerAllocateRequest{{DevicesIds: ids[1:]}}})
	if err != nil || got.ContainerResponses[0].Envs["BERTH_DISKS_MINE"] != "/dev/berth/mine/"+ids[1] {
		t.Errorf("got %v, %v", got, err)
	}
}

func TestResourcesFollowPoolsAndNeverTakeADiskFromItsPod(t *testing.T) {
	m := newAgent(t, 2, v1alpha1.AfterUseWipe)
	g := m.mustAdmit("p", 1)
	held := m.start(t, g)[0]
	fill(t, "p", held)
	m.setPools(m.pool("next", v1alpha1.AfterUseWipe, m.disks...))
	m.Await("disk.berth.io/next", 1, 0)
	m.Await(raw, 1, 0)
	assertFull(t, "p", m.start(t, g)...)

	m.remove(t, g)
	m.AwaitGone(raw)
	m.Await("disk.berth.io/next", 2, 0)
	assertFull(t, "", held)
	m.setPools()
	m.AwaitGone("disk.berth.io/next")
}

func TestAFreeDiskIsListedWhileItIsAttached(t *testing.T) {
	m := newAgent(t, 2, v1alpha1.AfterUseWipe)
	ids := m.Await(raw, 2, 0)
	m.disks[0].Unplug(t)
	m.Await(raw, 1, 0)
	m.disks[0].Attach(t)
	if again := m.Await(raw, 2, 0); !slices.Equal(again, ids) {
		t.Errorf("%v came back as %v", ids, again)
	}
}

func TestOneDoorWinsTheLastDiskAndTheOtherRecovers(t *testing.T) {
	m := newAgent(t, 1, v1alpha1.AfterUseWipe)
	claim := func() error {
		_, err := m.agent.Volumes.Create(t.Context(), placement.Demand{Name: "v", Pool: "raw", Bytes: 1})
		return err
	}
	var claimErr error
	var race sync.WaitGroup
	race.Go(func() { claimErr = claim() })
	g, podErr := m.admit("p", 1, slices.Sort)
	race.Wait()
	if (claimErr == nil) == (podErr == nil) {
		t.Fatalf("the claim got %v, and the pod %v", claimErr, podErr)
	}
	if podErr == nil {
		m.start(t, g)
		if _, misfit := errors.AsType[*placement.Misfit](claim()); !misfit {
			t.Error("a claim was not told that the pool is full")
		}
		m.remove(t, g)
		testbed.Eventually(t, claim)
	}
	m.Await(raw, 0, 0)
	fill(t, "v", m.disks...)
	check(t, m.agent.Volumes.Delete(t.Context(), "v"))
	assertFull(t, "", m.start(t, m.mustAdmit("q", 1))...)
}

func TestTheAgentOffersNoPoolsDiskByPath(t *testing.T) {
	m := newMachine(t, 2)
	m.config.Devices.Devices = []string{fmt.Sprintf("{name: loop, groups: [{paths: [{path: %q}]}, {paths: [{path: %q}]}]}", m.disks[0].Link(), m.disks[1].Link())}
	m.startAgent()
	m.Await("squat.ai/loop", 2, 0)
	m.setPools(m.pool("raw", v1alpha1.AfterUseWipe, m.disks[0]))
	got, err := m.Allocate("squat.ai/loop", m.Await("squat.ai/loop", 1, 0)...)
	if err != nil || m.diskAt(t, got.Devices[0].HostPath) != m.disks[1] {
		t.Errorf("got %v, %v", got, err)
	}
	g := m.mustAdmit("p", 1)
	m.start(t, g)
	m.setPools(m.pool("raw", v1alpha1.AfterUseWipe, m.disks[1]))
	m.Await("squat.ai/loop", 0, 0)
	m.remove(t, g)
	m.Await("squat.ai/loop", 1, 0)
}
