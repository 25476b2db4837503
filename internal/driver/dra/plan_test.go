package dra

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"unicode/utf8"

	resourceapi "k8s.io/api/resource/v1"
	draapi "k8s.io/kubelet/pkg/apis/dra/v1"
	cdi "tags.cncf.io/container-device-interface/specs-go"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/driver/device/generic"
	"berth.io/berth/internal/storage/report"
	"berth.io/berth/internal/testbed"
)

func disk(name string) part {
	p := part{name: name, disk: new(report.Claimable)}
	p.disk.Link = "/links/" + name
	return p
}

func TestEachDiskOfARequestGetsAPathOfItsOwn(t *testing.T) {
	for _, c := range []struct {
		given            v1alpha1.DeviceParameters
		unfenced         bool
		targets, refusal string
	}{
		{targets: "/dev/berth/a /dev/berth/b"},
		{given: v1alpha1.DeviceParameters{DevicePath: "/dev/data/"}, targets: "/dev/data/0 /dev/data/1"},
		{given: v1alpha1.DeviceParameters{MountPath: "/data/", FSType: "xfs", ReadOnly: new(true)}, unfenced: true, targets: "/data/0 /data/1"},
		{given: v1alpha1.DeviceParameters{MountPath: "/data", FSType: "xfs"}, refusal: "several disks would be at /data"},
		{given: v1alpha1.DeviceParameters{ReadOnly: new(true)}, unfenced: true, refusal: "cannot be kept read-only"},
	} {
		d, used, a, b := &Driver{options: Options{Unfenced: c.unfenced}}, map[string]int{}, disk("a"), disk("b")
		err := errors.Join(d.place(&a, c.given, used), d.place(&b, c.given, used))
		if testbed.WantError(t, err, c.refusal); err == nil {
			testbed.WantEqual(t, "the paths", a.target+" "+b.target, c.targets)
		}
	}
}

func TestAConfiguredDeviceTakesNoParametersOfADisk(t *testing.T) {
	p := part{configured: new(generic.Claimable)}
	testbed.Check(t, new(Driver).place(&p, v1alpha1.DeviceParameters{}, nil))
	testbed.WantError(t, new(Driver).place(&p, v1alpha1.DeviceParameters{ReadOnly: new(true)}, nil), "the parameters are for disks")
}

func TestAContainerGetsNoMoreAccessThanItsClaimGives(t *testing.T) {
	d, raw := &Driver{kubelet: "/k"}, disk("a")
	raw.target, raw.readOnly = "/dev/data", true
	testbed.WantEqual(t, "a raw disk", d.edits("uid", raw), cdi.ContainerEdits{
		DeviceNodes: []*cdi.DeviceNode{{Path: "/dev/data", HostPath: "/links/a", Type: "b", Permissions: "r"}},
	})
	formatted := raw
	formatted.target, formatted.fsType = "/data", "ext4"
	// The source lies inside the disk, so it is missing whenever the disk is not mounted.
	testbed.WantEqual(t, "a formatted disk", d.edits("uid", formatted), cdi.ContainerEdits{Mounts: []*cdi.Mount{{
		HostPath: "/k/plugins/" + v1alpha1.DRADriverName + "/mounts/uid/a/data", ContainerPath: "/data", Options: []string{"bind", "ro", "nosuid", "nodev"},
	}}})
}

func TestCallsForOneClaimNeverOverlapAndItsUIDNamesNoOtherFile(t *testing.T) {
	s, succeed := service{Driver: new(Driver)}, func() error { return nil }
	failure := s.alone(&draapi.Claim{Uid: "busy"}, func() error {
		for uid, want := range map[string]string{"busy": "still under way", "other": "", "": "not a claim's UID", "../other": "not a claim's UID"} {
			if got := s.alone(&draapi.Claim{Uid: uid}, succeed); !strings.Contains(got, want) || (got == "") != (want == "") {
				t.Errorf("%q gave %q, want %q", uid, got, want)
			}
		}
		return errors.New("the disk is gone")
	})
	testbed.WantEqual(t, "the failure", failure, "the disk is gone")
	testbed.WantEqual(t, "the next call", s.alone(&draapi.Claim{Uid: "busy"}, succeed), "")
}

func TestUnmountingDeletesNothingInsideAMountPoint(t *testing.T) {
	kubelet := t.TempDir()
	empty, kept := filepath.Join(mountDir(kubelet, "one"), "a"), filepath.Join(mountDir(kubelet, "two"), "b", "rows")
	testbed.Check(t, os.MkdirAll(empty, 0o700), os.MkdirAll(kept, 0o700))
	testbed.WantError(t, UnmountAll(kubelet), "not empty")
	if _, err := os.Stat(filepath.Dir(empty)); err == nil {
		t.Error("the other claim's directory is left")
	}
	_, err := os.Stat(kept)
	testbed.Check(t, err)
}

func TestAnAttributeIsCutToWhatTheAPIServerAccepts(t *testing.T) {
	device := newDevice("a", "disk")
	device.setText("model", "x"+strings.Repeat("é", 100))
	if got := *device.Attributes["model"].StringValue; !utf8.ValidString(got) || len(got) != resourceapi.DeviceAttributeMaxValueLength-1 {
		t.Errorf("the model is %q", got)
	}
}
