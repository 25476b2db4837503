package poolspec_test

import (
	"slices"
	"testing"

	"sigs.k8s.io/yaml"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model/poolspec"
)

func pool(t *testing.T, name, spec string) *v1alpha1.Pool {
	t.Helper()
	p := &v1alpha1.Pool{}
	p.Name = name
	if err := yaml.UnmarshalStrict([]byte("{"+spec+"}"), &p.Spec); err != nil {
		t.Fatal(err)
	}
	return p
}

func TestEachMistakeNamesItsField(t *testing.T) {
	for spec, want := range map[string]string{
		`file: {directory: /srv/a b, size: 1Gi}`: "",
		`disks: {type: NVMe}, whole: {}`:         "",
		`disks: {paths: ["/dev/disk/by-id/wwn-*"]}, whole: {via: [CSI, DevicePlugin], afterUse: Keep}`: "",
		``:                                                               "spec",
		`file: {directory: /a}, whole: {}`:                               "spec.whole",
		`file: {directory: /a}, disks: {}`:                               "spec.disks",
		`file: {}`:                                                       "spec.file.directory",
		`file: {directory: a}`:                                           "spec.file.directory",
		`file: {directory: /a/../b}`:                                     "spec.file.directory",
		`file: {directory: /a, size: 0}`:                                 "spec.file.size",
		`whole: {}`:                                                      "spec.disks",
		`disks: {paths: [sda]}, whole: {}`:                               "spec.disks.paths[0]",
		`disks: {paths: ["/dev/sd["]}, whole: {}`:                        "spec.disks.paths[0]",
		`disks: {type: nvme}, whole: {}`:                                 "spec.disks.type",
		`disks: {model: "a["}, whole: {}`:                                "spec.disks.model",
		`disks: {allowUnrecognizedData: true}, whole: {}`:                "spec.disks",
		`disks: {minSize: 2Gi, maxSize: 1Gi}, whole: {}`:                 "spec.disks.maxSize",
		`disks: {type: SSD}, whole: {via: [csi]}`:                        "spec.whole.via[0]",
		`disks: {type: SSD}, whole: {via: [CSI, CSI]}`:                   "spec.whole.via[1]",
		`disks: {type: SSD}, whole: {via: [DevicePlugin]}`:               "spec.whole.afterUse",
		`disks: {type: SSD}, whole: {afterUse: Erase}`:                   "spec.whole.afterUse",
		`file: {directory: /a}, nodeSelector: {matchLabels: {"a b": c}}`: "spec.nodeSelector.matchLabels",
	} {
		errs := poolspec.Validate(pool(t, "p", spec))
		if want == "" && len(errs) > 0 || want != "" && (len(errs) != 1 || errs[0].Field != want) {
			t.Errorf("{%s} gives %v, want an error at %q", spec, errs, want)
		}
	}
	for _, name := range []string{"", "Fast", "a/b"} {
		if errs := poolspec.Validate(pool(t, name, `file: {directory: /a}`)); len(errs) != 1 || errs[0].Field != "metadata.name" {
			t.Errorf("the name %q gives %v", name, errs)
		}
	}
}

func TestAnEditCannotStrandVolumes(t *testing.T) {
	old := pool(t, "p", `file: {directory: /a, size: 2Gi}`)
	for spec, allowed := range map[string]bool{
		`file: {directory: /a/, size: 1Gi}`: true,
		`file: {directory: /b}`:             false,
		`disks: {type: SSD}, whole: {}`:     false,
	} {
		if errs := poolspec.ValidateUpdate(old, pool(t, "p", spec)); allowed != (len(errs) == 0) {
			t.Errorf("{%s} gives %v", spec, errs)
		}
	}
}

func TestOnlyAnLVMPoolsLimitsAndDisksCanChange(t *testing.T) {
	old := pool(t, "p", `disks: {type: SSD}, lvm: {thin: {}}`)
	for spec, allowed := range map[string]bool{
		`disks: {type: HDD}, lvm: {thin: {overcommit: 3, fillLimit: 50}}`: true,
		`disks: {type: SSD}, lvm: {}`:                                     false,
		`disks: {type: SSD}, lvm: {thin: {}, span: true}`:                 false,
		`disks: {type: SSD}, whole: {}`:                                   false,
		`lvm: {thin: {}, volumeGroup: vg0}`:                               false,
	} {
		if errs := poolspec.ValidateUpdate(old, pool(t, "p", spec)); allowed != (len(errs) == 0) {
			t.Errorf("{%s} gives %v", spec, errs)
		}
	}
}

func TestAWholePoolServesClaimsByDefault(t *testing.T) {
	p := pool(t, "p", `disks: {type: SSD}, whole: {}`)
	if poolspec.Default(p); !slices.Equal(p.Spec.Whole.Via, []v1alpha1.Door{v1alpha1.DoorCSI}) {
		t.Errorf("via is %v", p.Spec.Whole.Via)
	}
}
