//go:build root

package agent_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/node/agent"
	"berth.io/berth/internal/storage"
	"berth.io/berth/internal/testbed"
)

// rawPod is a pod's use of a raw volume, at the path where a kubelet has it published.
type rawPod struct {
	*node
	volume model.Volume
	target string
}

// newRawPod publishes a file volume on a node whose kubelet is in its root, where check finds it.
func newRawPod(t *testing.T) rawPod {
	n := newNode(t)
	n.stop()
	n.config.Root = filepath.Join(n.dir, "r")
	n.config.KubeletDir = filepath.Join(n.config.Root, "kubelet")
	n.start()
	check(t, os.MkdirAll(filepath.Join(n.config.KubeletDir, "pods"), 0o700))
	n.filePool("1Gi")
	p := rawPod{n, n.create("v", "", 16*units.Mi), filepath.Join(n.config.KubeletDir, "plugins/kubernetes.io/csi/volumeDevices/publish/v/pod")}
	check(t, os.MkdirAll(filepath.Dir(p.target), 0o700))
	check(t, n.stage(p.volume))
	p.begin()
	return p
}

func (p rawPod) begin() {
	must(p.NodePublishVolume(p.t.Context(), &spec.NodePublishVolumeRequest{
		VolumeId: "v", StagingTargetPath: p.staging(p.volume), TargetPath: p.target, VolumeCapability: capability(""),
	}))
}

func (p rawPod) end() {
	must(p.NodeUnpublishVolume(p.t.Context(), &spec.NodeUnpublishVolumeRequest{VolumeId: "v", TargetPath: p.target}))
}

func (p rawPod) device() string {
	number, _ := blockdev.NumberAt(p.target)
	return "/dev/" + blockdev.Machine.Name(number)
}

func (p rawPod) detach() {
	device := must(os.Open(p.target))
	check(p.t, unix.IoctlSetInt(int(device.Fd()), unix.LOOP_CLR_FD, 0))
	check(p.t, device.Close())
}

func (p rawPod) wantFinding(text string) {
	p.t.Helper()
	if findings := fmt.Sprint(must(agent.Check(p.t.Context(), p.config.Root))); !strings.Contains(findings, text) {
		p.t.Errorf("check finds %s, want %q", findings, text)
	}
}

func awaitGuards(t *testing.T, device string, want int) {
	t.Helper()
	testbed.Eventually(t, func() error {
		if guards := testbed.Guards(device); len(guards) != want {
			return fmt.Errorf("%s has the guards %v, want %d", device, guards, want)
		}
		return nil
	})
}

func TestAGuardIsReplacedWhilePublishedAndSweptAfterwards(t *testing.T) {
	p := newRawPod(t)
	device := p.device()
	check(t, os.WriteFile(p.target, []byte("precious"), 0o600))
	check(t, testbed.RemoveGuards(device))
	awaitGuards(t, device, 1)

	// The volume stays staged, so the next pod must find it although the last one detached it.
	p.detach()
	p.end()
	awaitGuards(t, device, 0)
	p.begin()
	if data := must(os.ReadFile(p.target)); !strings.HasPrefix(string(data), "precious") {
		t.Error("the next pod does not read the volume")
	}
	p.end()
	check(t, p.unstage(p.volume))
}

func TestARepairGuardsAPublishedVolume(t *testing.T) {
	p := newRawPod(t)
	p.stop()
	check(t, testbed.RemoveGuards(p.device()))
	p.wantFinding("no guard")
	repairs := must(storage.Repair(t.Context(), storage.Config{Root: p.config.Root, Log: p.config.Log}, nil))
	if !strings.Contains(fmt.Sprint(repairs), "guarded for berth/volume/v") || len(testbed.Guards(p.device())) != 1 {
		t.Errorf("the repair did %v", repairs)
	}
	p.start()
	p.end()
	check(t, p.unstage(p.volume))
}

func TestARootLeavesAnothersGuardsAlone(t *testing.T) {
	p := newRawPod(t)
	other := t.TempDir()
	check(t, os.MkdirAll(filepath.Join(other, "kubelet/pods"), 0o700))
	p.stop()
	core := must(storage.Open(t.Context(), storage.Config{Root: other, KubeletDir: filepath.Join(other, "kubelet"), Log: p.config.Log}))
	check(t, core.Close())
	check(t, storage.RemoveGuards(other, filepath.Join(other, "kubelet")))
	if guards := testbed.Guards(p.device()); len(guards) != 1 {
		t.Errorf("the guards are %v", guards)
	}
	p.start()
	p.end()
	check(t, p.unstage(p.volume))
}

func TestANumberThatWasLostBeforeItWasGuardedIsOccupiedOrReported(t *testing.T) {
	p := newRawPod(t)
	p.stop()
	// The pod's node now has another number, as if its own had been freed and given out again.
	check(t, testbed.RemoveGuards(p.device()))
	other := testbed.NewDisk(t, 16*units.Mi)
	check(t, unix.Unmount(p.target, 0))
	check(t, unix.Mount(other.Path, p.target, "", unix.MS_BIND, ""))
	p.wantFinding("now means loop:" + other.File)

	far := farLoop(t)
	number, _ := blockdev.NumberAt(far)
	check(t, unix.Unmount(p.target, 0))
	check(t, unix.Mount(far, p.target, "", unix.MS_BIND, ""))
	p.wantFinding("no guard")
	p.start()
	if blockdev.Machine.Vacant(number) || blockdev.Machine.HasMedium(number) {
		t.Errorf("%s is still free for another volume, or is not empty", far)
	}
	p.end()
	check(t, p.unstage(p.volume))
	testbed.Eventually(t, func() error {
		if !blockdev.Machine.Vacant(number) {
			return fmt.Errorf("%s is still occupied", far)
		}
		return nil
	})
}

// farLoop makes a vacant loop device that no other test is given, since the lowest free one goes first.
func farLoop(t *testing.T) string {
	control := must(os.OpenFile("/dev/loop-control", os.O_RDWR, 0))
	index := 1500 // Below those that berth makes for itself, and removes when idle.
	for index < 2000 && unix.IoctlSetInt(int(control.Fd()), unix.LOOP_CTL_ADD, index) != nil {
		index++
	}
	t.Cleanup(func() {
		testbed.Eventually(t, func() error { return unix.IoctlSetInt(int(control.Fd()), unix.LOOP_CTL_REMOVE, index) })
		check(t, control.Close())
	})
	return fmt.Sprint("/dev/loop", index)
}
