//go:build root

package agent_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/driver/csi"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/testbed"
)

func TestTheDriverOffersItselfToTheKubelet(t *testing.T) {
	n := newNode(t)
	path := filepath.Join(n.config.KubeletDir, "plugins_registry", "csi.berth.io-reg.sock")
	conn := must(socket.GRPC(path))
	defer conn.Close()
	info := must(registration.NewRegistrationClient(conn).GetInfo(t.Context(), &registration.InfoRequest{}, grpc.WaitForReady(true)))
	if info.Type != registration.CSIPlugin || info.Name != v1alpha1.CSIDriverName || info.Endpoint != csi.Socket(n.config.KubeletDir) {
		t.Errorf("it registers as %v", info)
	}
	n.stop()
	if _, err := os.Lstat(path); err == nil {
		t.Error("a stopped agent is still registered")
	}
}

func TestBadRequestsAreRefusedWithTheirCause(t *testing.T) {
	n := newNode(t)
	n.filePool("64Mi")
	type request = spec.CreateVolumeRequest
	for name, c := range map[string]struct {
		edit func(*request)
		code codes.Code
		says string
	}{
		"too large":         {func(r *request) { r.CapacityRange.RequiredBytes = 65 * units.Mi }, codes.ResourceExhausted, "1048576 bytes) missing"},
		"limit below round": {func(r *request) { r.CapacityRange.LimitBytes = units.Mi }, codes.OutOfRange, "rounds up"},
		"unknown pool":      {func(r *request) { r.Parameters["pool"] = "q" }, codes.ResourceExhausted, `no pool "q"`},
		"unknown parameter": {func(r *request) { r.Parameters["pol"] = "p" }, codes.InvalidArgument, `"pol"`},
		"escaping name":     {func(r *request) { r.Name = "../v" }, codes.InvalidArgument, "letters"},
		"option as name":    {func(r *request) { r.Name = "-F" }, codes.InvalidArgument, "letters"},
		"other filesystem":  {func(r *request) { r.VolumeCapabilities[0] = capability("vfat") }, codes.InvalidArgument, "vfat"},
		"many nodes": {func(r *request) {
			r.VolumeCapabilities[0].AccessMode.Mode = spec.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER
		}, codes.InvalidArgument, "one node"},
		"another node": {func(r *request) {
			r.AccessibilityRequirements = &spec.TopologyRequirement{Requisite: []*spec.Topology{{Segments: map[string]string{v1alpha1.TopologyKey: "node-b"}}}}
		}, codes.ResourceExhausted, "node-b"},
	} {
		r := &request{
			Name: "v", Parameters: map[string]string{"pool": "p"}, CapacityRange: &spec.CapacityRange{RequiredBytes: 1},
			VolumeCapabilities: []*spec.VolumeCapability{capability(placement.Ext4)},
		}
		c.edit(r)
		_, err := n.CreateVolume(t.Context(), r)
		if wantCode(t, err, c.code); !strings.Contains(fmt.Sprint(err), c.says) {
			t.Errorf("%s: %v, want it to say %q", name, err, c.says)
		}
	}
	if volumes := must(n.View().Volumes()); len(volumes) > 0 {
		t.Errorf("refusals left %v", volumes)
	}
}

func TestABusyVolumeAnswersAborted(t *testing.T) {
	n := newNode(t)
	n.filePool("64Mi")
	v := n.create("v", placement.Ext4, 0)
	lease := must(n.Volumes.Lock(t.Context(), v.Name))
	answers := make(chan error)
	for range 2 {
		go func() { answers <- n.stage(v) }()
	}
	wantCode(t, <-answers, codes.Aborted)
	lease.Unlock()
	check(t, <-answers)
	check(t, n.unstage(v))
}

func TestAVolumeIsOnlyEverUsedAsWhatItIs(t *testing.T) {
	n := newNode(t)
	n.filePool("64Mi")
	v, raw := n.create("v", placement.Ext4, 0), n.create("raw", "", 0)
	for _, wrong := range []model.Volume{{Name: "v", FSType: placement.XFS}, {Name: "v"}, {Name: "raw", FSType: placement.Ext4}} {
		wantCode(t, n.stage(wrong), codes.FailedPrecondition)
	}
	wantCode(t, n.publish(v, false), codes.FailedPrecondition)
	wantCode(t, n.publish(raw, false), codes.FailedPrecondition)
	wantCode(t, n.publish(raw, true), codes.InvalidArgument)
	if err := n.stage(v, "--bind"); err == nil {
		t.Error("a bad mount option was accepted")
	}
	testbed.AssertNoLeaks(t, n.dir)
}

func TestReadOnlyAndMountOptionsAreHonoured(t *testing.T) {
	n := newNode(t)
	n.filePool("64Mi")
	v := n.create("v", placement.Ext4, 0)
	check(t, n.stage(v, "noexec", "noatime,commit=17"))
	check(t, n.publish(v, true))
	check(t, n.publish(v, true))
	wantCode(t, n.publish(v, false), codes.AlreadyExists)
	if err := os.WriteFile(filepath.Join(n.target(v), "data"), nil, 0o600); !errors.Is(err, syscall.EROFS) {
		t.Errorf("writing to a read-only volume: %v", err)
	}
	options := testbed.Command(t, "findmnt", "-no", "OPTIONS", n.target(v))
	for _, want := range []string{"noexec", "noatime", "commit=17"} {
		if !strings.Contains(options, want) {
			t.Errorf("it is mounted %s, without %s", options, want)
		}
	}
	n.unmount(v)
}

func TestARawVolumeKeepsItsDeviceWhileAnyoneCanReachIt(t *testing.T) {
	n := newNode(t)
	n.filePool("64Mi")
	v := n.create("v", "", 0)
	n.mount(v)
	wantCode(t, n.unstage(v), codes.FailedPrecondition)

	straggler := must(os.Open(must(n.deviceOf(v))))
	n.unmount(v)
	target := n.mount(v)
	check(t, straggler.Close())
	check(t, os.WriteFile(target, []byte("precious"), 0o600))
	if loops := testbed.LoopsUnder(n.dir); len(loops) != 1 {
		t.Errorf("the volume has the devices %v", loops)
	}
	n.wantData(v, "precious")
}

func (n *node) deviceOf(v model.Volume) (string, error) {
	lease := must(n.Volumes.Lock(n.t.Context(), v.Name))
	defer lease.Unlock()
	device, err := lease.Device()
	return device.Path, err
}

func TestAPoolThatGainsADiskSaysSoAtOnce(t *testing.T) {
	disk := testbed.NewDisk(t, 16*units.Mi)
	n := newNode(t)
	n.wholePool(disk)
	disk.Detach(t)
	testbed.AssertNoLeaks(t, filepath.Dir(disk.File))

	var free atomic.Int64
	free.Store(-1)
	n.stop()
	// The test's link is not udev's, and may come after the kernel's event.
	n.config.Inventory = inventory.New(inventory.Options{RescanPeriod: time.Second})
	n.config.OnChange = func() { free.Store(n.Capacity().Pools[0].FreeBytes()) }
	n.start()
	await := func(want int64) {
		testbed.Eventually(t, func() error {
			if got := free.Load(); got != want {
				return fmt.Errorf("the last change left %d bytes free, want %d", got, want)
			}
			return nil
		})
	}
	await(0)
	disk.Attach(t)
	await(16 * units.Mi)
}
