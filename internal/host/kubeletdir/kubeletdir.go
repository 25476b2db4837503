// Package kubeletdir names the places in a kubelet's directory where others
// meet it. It never touches them.
package kubeletdir

import "path/filepath"

// Dir is a kubelet's directory.
type Dir string

// Stock is where upstream kubelet keeps its own.
const Stock Dir = "/var/lib/kubelet"

// DevicePlugins holds the sockets of device plugins.
func (d Dir) DevicePlugins() string { return filepath.Join(string(d), "device-plugins") }

// DevicePluginSocket is where device plugins register. Every kubelet serves it.
func (d Dir) DevicePluginSocket() string { return filepath.Join(d.DevicePlugins(), "kubelet.sock") }

// PluginRegistry holds the sockets through which CSI drivers register.
func (d Dir) PluginRegistry() string { return filepath.Join(string(d), "plugins_registry") }

// PodResourcesSocket is where the PodResources API is served.
func (d Dir) PodResourcesSocket() string {
	return filepath.Join(string(d), "pod-resources", "kubelet.sock")
}

// CDI holds CDI specifications that only berth's kubelet reads.
func (d Dir) CDI() string { return filepath.Join(string(d), "cdi") }

// APISocket is where berth's kubelet serves logs and exec.
func (d Dir) APISocket() string { return filepath.Join(string(d), "api.sock") }

// OwnerLabel is the label whose value, on a sandbox or container of berth's kubelet, is that kubelet's directory.
const OwnerLabel = "berth.io/kubelet"
