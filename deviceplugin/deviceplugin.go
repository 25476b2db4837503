// Package deviceplugin offers a node's devices to pods that ask by resource
// limit, through the device plugin API (v1beta1) of any kubelet. It never talks
// to an API server.
package deviceplugin

import (
	"log/slog"

	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
)

// DevicePlugin offers devices to the kubelet between Serve and Stop.
type DevicePlugin interface {
	// Serve listens, registers with the kubelet and returns. Until Stop, it
	// registers in the background with each kubelet that starts, so none need be
	// running yet.
	Serve() error
	// Stop withdraws the devices, and waits for the plugin's goroutines. Running
	// containers keep what they hold. Stopping twice is harmless.
	Stop() error
}

// Option changes one of a plugin's defaults.
type Option func(*options)

type options struct {
	pluginDirectory string
	log             *slog.Logger
}

func newOptions(opts []Option) options {
	o := options{pluginDirectory: pluginapi.DevicePluginPath, log: slog.Default()}
	for _, apply := range opts {
		apply(&o)
	}
	return o
}

// WithPluginDirectory names the directory that holds the kubelet's
// kubelet.sock. The default is /var/lib/kubelet/device-plugins.
func WithPluginDirectory(dir string) Option {
	return func(o *options) { o.pluginDirectory = dir }
}

// WithLogger replaces slog's default logger.
func WithLogger(log *slog.Logger) Option {
	return func(o *options) { o.log = log }
}
