package joined_test

import (
	"context"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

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
	s.awaitOutput([]string{"get", "csinode", s.b.Name, `--output=jsonpath=[{.spec.drivers[?(@.name=="csi.spiffe.io")].name}]`}, "[]")
	s.awaitOutput(drivers, "csi.berth.io", "fuse.berth.io")
}

// dongles is a device plugin with one device.
type dongles struct {
	pluginapi.UnimplementedDevicePluginServer
}

func (dongles) GetDevicePluginOptions(context.Context, *pluginapi.Empty) (*pluginapi.DevicePluginOptions, error) {
	return &pluginapi.DevicePluginOptions{}, nil
}

func (dongles) ListAndWatch(_ *pluginapi.Empty, stream pluginapi.DevicePlugin_ListAndWatchServer) error {
	err := stream.Send(&pluginapi.ListAndWatchResponse{Devices: []*pluginapi.Device{{ID: "first", Health: pluginapi.Healthy}}})
	<-stream.Context().Done()
	return err
}

func (dongles) Allocate(_ context.Context, r *pluginapi.AllocateRequest) (*pluginapi.AllocateResponse, error) {
	given := &pluginapi.ContainerAllocateResponse{Envs: map[string]string{"DONGLE": r.ContainerRequests[0].DevicesIds[0]}}
	return &pluginapi.AllocateResponse{ContainerResponses: []*pluginapi.ContainerAllocateResponse{given}}, nil
}

func aRegistryPluginGivesDevicesAndAnUnservedResourceIsSkipped(s *scene) {
	info := &registration.PluginInfo{Type: registration.DevicePlugin, Name: "example.com/dongle", SupportedVersions: []string{pluginapi.Version}}
	socket := s.servePlugin(s.b, info, func(server *grpc.Server) { pluginapi.RegisterDevicePluginServer(server, dongles{}) })
	s.kubectl("patch", "node", s.b.Name, "--subresource=status", "--type=merge", `--patch={"status": {"capacity": {"example.com/licence": "1"}}}`)
	allocatable := []string{"get", "node", s.b.Name, "--output=jsonpath={.status.allocatable}"}
	s.awaitOutput(allocatable, `"example.com/dongle":"1"`, `"example.com/licence":"1"`)
	s.apply(`{apiVersion: v1, kind: Pod, metadata: {name: user},
  spec: {containers: [{name: c, IMAGE, command: [sh, -c, 'IDLE'], resources: {limits: {example.com/dongle: 1, example.com/licence: 1}}}]}}`)
	s.awaitReady("user")
	s.want(s.shell("user", "echo $DONGLE"), "first")
	s.check(os.Remove(socket))
	s.awaitOutput(allocatable, `"example.com/dongle":"0"`)
}

// pluginsInPodsFindUpstreamsDirectories gives a node no --kubelet-dir. Its /var/lib/kubelet is a link, as where that has been moved to another disk.
func pluginsInPodsFindUpstreamsDirectories(s *scene) {
	dir, shared := s.root.TempDir(), s.root.TempDir()
	s.write(filepath.Join(shared, "greeting"), "from the driver")
	s.check(unix.Mount("tmpfs", "/var/lib", "tmpfs", 0, "")) // Only the test bed's namespace has it.
	s.root.Cleanup(func() { _ = unix.Unmount("/var/lib", unix.MNT_DETACH) })
	s.check(os.Mkdir(filepath.Join(dir, "kubelet"), 0o750))
	s.check(os.Symlink(filepath.Join(dir, "kubelet"), "/var/lib/kubelet"))
	node := s.JoinIn(dir, "node-c", "--kubelet-dir=")
	node.AwaitReady(s)
	s.apply(`{apiVersion: storage.k8s.io/v1, kind: CSIDriver, metadata: {name: csi.spiffe.io},
  spec: {attachRequired: false, podInfoOnMount: true, fsGroupPolicy: None, volumeLifecycleModes: [Ephemeral]}}`)
	s.pod("plugins", node, `volumes: [{name: tools, hostPath: {path: `+filepath.Dir(testbed.Built(s, "tools/spiffe-csi-driver"))+`}}, {name: shared, hostPath: {path: `+shared+`}},
  {name: pods, hostPath: {path: /var/lib/kubelet/pods, type: Directory}}, {name: plugins, hostPath: {path: /var/lib/kubelet/plugins, type: Directory}},
  {name: registry, hostPath: {path: /var/lib/kubelet/plugins_registry, type: Directory}}, {name: devices, hostPath: {path: /var/lib/kubelet/device-plugins, type: Directory}}],
containers: [
  {name: driver, IMAGE, securityContext: {privileged: true}, command: [/tools/spiffe-csi-driver, -node-id=c, -csi-socket-path=/csi/spiffe.sock, -workload-api-socket-dir=/shared],
    volumeMounts: [&tools {name: tools, mountPath: /tools}, &csi {name: plugins, mountPath: /csi}, {name: shared, mountPath: /shared},
      {name: pods, mountPath: /var/lib/kubelet/pods, mountPropagation: Bidirectional}]},
  {name: registrar, IMAGE, command: [/tools/csi-node-driver-registrar, --csi-address=/csi/spiffe.sock, --kubelet-registration-path=/var/lib/kubelet/plugins/spiffe.sock, --timeout=1m],
    volumeMounts: [*tools, *csi, {name: registry, mountPath: /registration}]},
  {name: devices, IMAGE, command: [/tools/generic-device-plugin, '--listen=127.0.0.1:0', --domain=example.com, '--device={"name": "zero", "groups": [{"paths": [{"path": "/dev/zero", "mountPath": "/dev/given"}]}]}'],
    volumeMounts: [*tools, {name: devices, mountPath: /var/lib/kubelet/device-plugins}]}]`)
	s.awaitOutput([]string{"get", "node", node.Name, "--output=jsonpath={.status.allocatable}"}, `"example.com/zero":"1"`)
	s.pod("user", node, `volumes: [{name: v, csi: {driver: csi.spiffe.io, readOnly: true}}],
  containers: [{name: c, IMAGE, command: [sh, -c, 'IDLE'], resources: {limits: {example.com/zero: 1}}, volumeMounts: [{name: v, mountPath: /v}]}]`)
	s.awaitReady("user")
	s.want(s.shell("user", "test -c /dev/given; cat /v/greeting"), "from the driver")
	s.kubectl("delete", "pod", "user")
}
