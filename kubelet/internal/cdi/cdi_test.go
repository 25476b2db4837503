package cdi_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"berth.io/berth/kubelet/internal/cdi"
	"berth.io/berth/kubelet/internal/devices"
)

const spec = `cdiVersion: 0.5.0
kind: example.com/gpu
containerEdits: {env: [COMMON=1]}
devices:
- name: plain
  containerEdits:
    env: [A=b=c]
    deviceNodes: [{path: /dev/gpu, hostPath: /dev/zero}]
    mounts: [{hostPath: /dev/null, containerPath: /lib/gpu, options: [bind, ro]}]
- {name: rival, containerEdits: {deviceNodes: [{path: /dev/gpu, hostPath: /dev/null}]}}
- {name: hooked, containerEdits: {hooks: [{hookName: createContainer, path: /bin/true}]}}
- {name: unmounted, containerEdits: {mounts: [{hostPath: /dev/null/data, containerPath: /data}]}}
`

func resolve(t *testing.T, runtimeHasCDI bool, names ...string) (edits devices.Edits, _ error) {
	dir := t.TempDir()
	for name, text := range map[string]string{"gpu.yaml": spec, "broken.json": "{"} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	for _, name := range names {
		edits.CDIDevices = append(edits.CDIDevices, &runtimeapi.CDIDevice{Name: "example.com/gpu=" + name})
	}
	err := cdi.Resolver{Dirs: []string{dir + "/absent", dir}, RuntimeHasCDI: runtimeHasCDI}.Resolve(&edits)
	return edits, err
}

func TestADeviceBecomesPartOfTheRequestUnlessOnlyTheRuntimeCanGiveIt(t *testing.T) {
	edits, err := resolve(t, true, "plain", "hooked", "plain")
	if err != nil || len(edits.Envs) != 2 || string(edits.Envs[1].Value) != "b=c" || len(edits.Devices) != 1 || edits.Devices[0].HostPath != "/dev/zero" ||
		len(edits.Mounts) != 1 || !edits.Mounts[0].Readonly || len(edits.CDIDevices) != 1 || edits.CDIDevices[0].Name != "example.com/gpu=hooked" {
		t.Errorf("got %+v, %v", edits, err)
	}
}

func TestNoDeviceIsDroppedSilently(t *testing.T) {
	for name, cause := range map[string]string{"hooked": "has hooks", "absent": "broken.json", "rival": "another device is at /dev/gpu", "unmounted": "/dev/null/data"} {
		if _, err := resolve(t, false, "plain", name); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("%s gives %v, want %q", name, err, cause)
		}
	}
}
