package joined_test

import (
	"path/filepath"

	"berth.io/berth/internal/testbed"
	"berth.io/berth/test/upstream/controlplane"
	"berth.io/berth/test/upstream/joined"
)

// othersPluginsWorkUnchanged runs generic-device-plugin, and SPIFFE's CSI driver with Kubernetes' registrar.
func othersPluginsWorkUnchanged(s *scene) {
	shared, dir := s.root.TempDir(), s.b.KubeletDir()
	socket := filepath.Join(s.root.TempDir(), "csi.sock")
	s.write(filepath.Join(shared, "greeting"), "from the driver")
	run := func(tool string, args ...string) *controlplane.Process {
		return controlplane.Run(s, s.b.Command(testbed.Built(s, "tools/"+tool), args...))
	}
	// Its socket has a long name, so it needs a short way to the directory.
	run("generic-device-plugin", "--plugin-directory="+filepath.Join(joined.Here, "kubelet", "device-plugins"), "--listen=127.0.0.1:0", "--domain=example.com",
		`--device={"name": "zero", "groups": [{"count": 3, "paths": [{"path": "/dev/zero", "mountPath": "/dev/given"}]}]}`)
	run("spiffe-csi-driver", "-node-id=node-b", "-csi-socket-path="+socket, "-workload-api-socket-dir="+shared)
	registrar := run("csi-node-driver-registrar", "--csi-address="+socket, "--kubelet-registration-path="+socket, "--timeout=1m",
		"--plugin-registration-path="+filepath.Join(dir, "plugins_registry"))
	drivers := []string{"get", "csinode", s.b.Name, "--output=jsonpath=[{.spec.drivers[*].name}]"}
	s.awaitOutput(drivers, "csi.spiffe.io")

	s.apply(`{apiVersion: storage.k8s.io/v1, kind: CSIDriver, metadata: {name: csi.spiffe.io},
  spec: {attachRequired: false, podInfoOnMount: true, fsGroupPolicy: None, volumeLifecycleModes: [Ephemeral]}}
---
{apiVersion: v1, kind: Pod, metadata: {name: user}, spec: {volumes: [{name: v, csi: {driver: csi.spiffe.io, readOnly: true}}],
  containers: [{name: c, IMAGE, command: [sh, -c, 'IDLE'], resources: {limits: {example.com/zero: 1}}, volumeMounts: [{name: v, mountPath: /v}]}]}}`)
	s.awaitReady("user")
	s.want(s.shell("user", "cat /v/greeting; head -c 4 /dev/given | od -An -tx1; touch /v/new 2>&1 || true"), "from the driver", "00 00 00 00", "Read-only")
	s.kubectl("delete", "pod", "user")
	if left := must(filepath.Glob(filepath.Join(shared, "*"))); len(left) != 1 {
		s.Errorf("unmounting left the driver's directory with %q", left)
	}
	registrar.Stop()
	s.awaitOutput(drivers, "[csi.berth.io]")
}
