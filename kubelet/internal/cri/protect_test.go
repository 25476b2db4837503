package cri

import (
	"encoding/json"
	"testing"

	"github.com/prometheus/procfs"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"berth.io/berth/internal/testbed"
)

func TestBindMountsGainTheirProtectiveOptionsAndLoseNothing(t *testing.T) {
	p := protection{options: map[string][]string{"/data": {"noexec", "nosuid"}}, devices: map[string]bool{"/disk": true}, noDevices: true}
	for given, want := range map[string]string{
		`{"destination":"/data/","options":["rbind","nosuid"],"unknown":1}`: `{"destination":"/data/","options":["rbind","nosuid","noexec","nodev"],"unknown":1}`,
		`{"destination":"/declared-by-the-image","options":["bind"]}`:       `{"destination":"/declared-by-the-image","options":["bind","nodev"]}`,
		`{"destination":"/disk","options":["bind"]}`:                        `{"destination":"/disk","options":["bind"]}`,
		`{"destination":"/dev","options":["nosuid"]}`:                       `{"destination":"/dev","options":["nosuid"]}`,
	} {
		var mount object
		testbed.Check(t, json.Unmarshal([]byte(given), &mount))
		changed, err := p.add(mount)
		got, _ := json.Marshal(mount)
		if err != nil || string(got) != want || changed != (given != want) {
			t.Errorf("%s became %s (changed: %t, %v)", given, got, changed, err)
		}
	}
}

func TestARuntimeThatTakesNoMountOptionsRefusesAContainerThatNeedsThem(t *testing.T) {
	spec := ContainerSpec{Mounts: []*runtimeapi.Mount{{HostPath: t.TempDir(), ContainerPath: "/data"}}}
	for want, options := range map[string][]string{"": {"ro"}, "/data must be nosuid, nodev": {"bind", "nosuid", "nodev"}} {
		spec.MountOptions = map[string][]string{"/data": Protective(options)}
		p, err := protectionFor(spec, false)
		testbed.Check(t, err)
		testbed.WantError(t, p.refusal(spec), want)
	}
}

func TestOnlyAContainersOwnDeviceCgroupFiltersDevices(t *testing.T) {
	devices, memory := []string{"devices"}, []string{"memory"}
	for name, c := range map[string]struct {
		groups []procfs.Cgroup
		want   bool
	}{
		"v2":                {[]procfs.Cgroup{{Path: "/k8s.io/abc123"}}, true},
		"v2, the runtime's": {[]procfs.Cgroup{{Path: "/system.slice/containerd.service"}}, false},
		"v1":                {[]procfs.Cgroup{{HierarchyID: 2, Controllers: memory, Path: "/"}, {HierarchyID: 1, Controllers: devices, Path: "/abc123"}}, true},
		"v1, memory only":   {[]procfs.Cgroup{{HierarchyID: 2, Controllers: memory, Path: "/abc123"}, {HierarchyID: 1, Controllers: devices, Path: "/"}}, false},
		"unreadable":        {nil, false},
	} {
		testbed.WantEqual(t, name, filtersDevices(c.groups, "abc123"), c.want)
	}
}
