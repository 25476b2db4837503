//go:build root

package generic_test

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/google/go-cmp/cmp"
	"google.golang.org/protobuf/testing/protocmp"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"berth.io/berth/internal/driver/device/generic"
	"berth.io/berth/internal/host/kubeletdir/checkpoint"
	"berth.io/berth/internal/testbed"
)

func TestIDsAreGenericDevicePlugins(t *testing.T) {
	n := start(t, generic.Options{Source: groups("{count: 2, paths: [{path: /dev/zero}, {path: /dev/null}]}")})
	// printf 0/dev/zero/dev/null | sha1sum, and the same with 1.
	want := []string{"46f755547d671a5f60ccb9765a5a20d1c95692f6", "74baaf668642a6bc029dbdc2ce6509792bea4205"}
	slices.Sort(want)
	if got := n.Await(thing, 2, 0); !slices.Equal(got, want) {
		t.Errorf("got %v", got)
	}
}

func TestTheLongestListFitsAKubelet(t *testing.T) {
	dir := t.TempDir()
	write(t, dir, "a=", "b=")
	n := start(t, generic.Options{Source: groups("{count: 75000, paths: [{path: '%s/*'}]}", dir)})
	n.Await(thing, 0, 75_000)
	n.awaitLog("can list only 75000")
}

func TestAContainerGetsEachFileOnceWhereItWasAskedFor(t *testing.T) {
	dir := t.TempDir()
	n := start(t, generic.Options{Source: groups(`{count: 2, paths: [{path: /dev/null}, {path: /dev/zer*, mountPath: /in/, permissions: r},
		{path: %s, mountPath: /data, type: Mount, readOnly: true}]}`, dir)})
	got, err := n.Allocate(thing, n.Await(thing, 2, 0)...)
	check(t, err)
	want := &pluginapi.ContainerAllocateResponse{
		Devices: []*pluginapi.DeviceSpec{
			{HostPath: "/dev/null", ContainerPath: "/dev/null", Permissions: "mrw"},
			{HostPath: "/dev/zero", ContainerPath: "/in/zero", Permissions: "r"},
		},
		Mounts: []*pluginapi.Mount{{HostPath: dir, ContainerPath: "/data", ReadOnly: true}},
	}
	if diff := cmp.Diff(want, got, protocmp.Transform()); diff != "" {
		t.Error(diff)
	}
}

func TestPathsPairUpAsDevicesComeAndGo(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "not", "yet")
	n := start(t, generic.Options{Source: groups("{paths: [{path: '%[1]s/pcm*'}, {path: '%[1]s/ctl*', limit: 2}, {path: '%[1]s/x', optional: true}]}", dir)})
	n.assertOffers()
	plug(t, dir, "pcm0", "pcm1", "pcm2", "ctl0")
	n.assertOffers("pcm0+ctl0", "pcm1+ctl0")
	plug(t, dir, "ctl1")
	n.assertOffers("pcm0+ctl0", "pcm1+ctl1", "pcm2+ctl0")
	plug(t, dir, "x")
	n.assertOffers("pcm0+ctl0+x")
	check(t, os.RemoveAll(dir))
	n.assertOffers()
	plug(t, dir, "pcm5", "ctl5")
	n.assertOffers("pcm5+ctl5")
}

func TestALinkIsHealthyOnlyWhileItLeadsToADevice(t *testing.T) {
	dir := t.TempDir()
	write(t, dir, "by-id/modem->../nodes/tty0")
	n := start(t, generic.Options{Source: groups("{paths: [{path: '%s/by-id/*'}]}", dir)})
	n.Await(thing, 0, 1)
	plug(t, dir, "nodes/tty0")
	n.Await(thing, 1, 0)
	check(t, os.Remove(dir+"/nodes/tty0"))
	write(t, dir, "nodes/tty0=")
	n.awaitLog("is not a device")
	n.Await(thing, 0, 1)
}

func TestAnUnpluggedDeviceIsUnhealthyForThePodThatHoldsIt(t *testing.T) {
	dir := t.TempDir()
	plug(t, dir, "a", "b")
	n := start(t, generic.Options{Source: groups("{paths: [{path: '%s/*'}]}", dir)})
	ids := n.Await(thing, 2, 0)
	check(t, checkpoint.Write(n.dir, []checkpoint.Grant{{Pod: "p", Resource: thing, Devices: checkpoint.DevicesPerNUMA{0: ids[:1]}}}))
	check(t, os.RemoveAll(dir))
	n.Await(thing, 0, 1)
	plug(t, dir, "a", "b")
	if again := n.Await(thing, 2, 0); !slices.Equal(again, ids) {
		t.Errorf("%v came back as %v", ids, again)
	}
}

func TestUSBDevicesMatchByVendorProductAndSerial(t *testing.T) {
	sys, dev := t.TempDir(), t.TempDir()
	attach := func(port, product, serial, number, node string) {
		write(t, sys+"/bus/usb/devices/"+port, "idVendor=1a86", "idProduct="+product, "serial="+serial, "busnum=3", "devnum="+number)
		plug(t, dev, "bus/usb/003/"+node)
	}
	n := start(t, generic.Options{Sys: sys, Dev: dev, Source: groups("{usb: [{vendor: 1A86, product: f}]}, {count: 2, usb: [{vendor: 1a86, product: '7523', serial: B}]}")})
	n.assertOffers()
	attach("3-1", "7523", "A", "9", "009")
	attach("3-2", "7523", "B", "10", "010")
	n.assertOffers("010", "010")
	attach("3-3", "000f", "", "11", "011")
	attach("3-4", "000f", "", "120", "120")
	n.assertOffers("010", "010", "011+120")
	check(t, os.Remove(dev+"/bus/usb/003/010"))
	n.assertOffers("011+120")
}

func TestABadEditLeavesTheLastGoodConfiguration(t *testing.T) {
	dir := t.TempDir()
	write(t, dir, "c.yaml=devices: [{name: thing, groups: [{paths: [{path: /dev/null}]}]}]")
	n := start(t, generic.Options{Source: generic.Source{File: dir + "/c.yaml"}})
	n.assertOffers("null")
	write(t, dir, "c.yaml=devices: [{name: thing, gruops: []}]")
	n.awaitLog("c.yaml:1: devices[0].gruops: unknown field")
	check(t, os.Remove(dir+"/c.yaml"))
	n.awaitLog("no such file")
	n.assertOffers("null")

	write(t, dir, "c.yaml=devices: [{name: thing, groups: [{paths: [{path: /dev/zero}]}]}]")
	n.assertOffers("zero")
	if got := n.Registrations(); got != 1 {
		t.Errorf("the edits cost %d registrations", got)
	}
	write(t, dir, "c.yaml={domain: example.com, devices: [{name: other, groups: [{paths: [{path: /dev/zero}]}]}]}")
	n.Await("example.com/other", 1, 0)
	n.AwaitGone(thing)
}

func TestAMountedConfigMapIsFollowed(t *testing.T) {
	dir := t.TempDir()
	write(t, dir, "..null/c.yaml=devices: [{name: thing, groups: [{paths: [{path: /dev/null}]}]}]", "..data->..null", "c.yaml->..data/c.yaml")
	n := start(t, generic.Options{Source: generic.Source{File: dir + "/c.yaml"}})
	n.assertOffers("null")
	for _, name := range []string{"zero", "full"} {
		write(t, dir, ".."+name+"/c.yaml=devices: [{name: thing, groups: [{paths: [{path: /dev/"+name+"}]}]}]", "..next->.."+name)
		check(t, os.Rename(dir+"/..next", dir+"/..data"))
		n.assertOffers(name)
	}
}

func TestDevicesPastALimitAreLeftOutAndLogged(t *testing.T) {
	n := start(t, generic.Options{Source: groups("{count: 2, paths: [{path: /dev/null}]}, {count: 74999, paths: [{path: /dev/zero}]}")})
	n.awaitLog("only 75000 devices of one resource")
	n.Await(thing, 2, 0)

	var offered atomic.Int64
	start(t, generic.Options{
		Source:      generic.Source{Devices: []string{"{name: thing, via: DRA, groups: [{count: 4097, paths: [{path: /dev/null}]}]}"}},
		OnClaimable: func(devices []generic.Claimable) { offered.Store(int64(len(devices))) },
	}).awaitLog("devices=4097 limit=4096")
	testbed.Eventually(t, func() error {
		if count := offered.Load(); count != 4096 {
			return fmt.Errorf("%d are offered", count)
		}
		return nil
	})
}

func TestALastingFailureIsLoggedOnce(t *testing.T) {
	dir := t.TempDir()
	write(t, dir, "file=")
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	var log strings.Builder
	looks := 0
	set, err := generic.New(generic.Options{
		Source: groups("{paths: [{path: /dev/null}]}"), PluginDirectory: filepath.Join(dir, "file"), Log: slog.New(slog.NewTextHandler(&log, nil)),
		OnClaimable: func([]generic.Claimable) {
			if looks++; looks == 2 {
				stop()
			}
		},
	})
	check(t, err)
	set.Refresh()
	check(t, set.Run(ctx))
	if strings.Count(log.String(), "Cannot offer every device") != 1 {
		t.Errorf("the log is:\n%s", &log)
	}
}
