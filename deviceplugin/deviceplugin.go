// Package deviceplugin offers a node's devices to pods that ask by resource
// limit, through the device plugin API (v1beta1) of any kubelet. It never talks
// to an API server.
package deviceplugin

import (
	"log/slog"

	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/storage"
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
	root            string
	pool            *v1alpha1.Pool
	ledger          Ledger
	mounts          []*pluginapi.Mount
}

func newOptions(opts []Option) options {
	o := options{pluginDirectory: pluginapi.DevicePluginPath, log: slog.Default(), root: storage.DefaultRoot}
	for _, apply := range opts {
		apply(&o)
	}
	return o
}

// WithPluginDirectory names the directory that holds the kubelet's
// kubelet.sock. The default is /var/lib/kubelet/device-plugins. The block
// device plugin takes its parent for the kubelet's directory.
func WithPluginDirectory(dir string) Option {
	return func(o *options) { o.pluginDirectory = dir }
}

// WithLogger replaces slog's default logger.
func WithLogger(log *slog.Logger) Option {
	return func(o *options) { o.log = log }
}

// WithMounts has the FUSE plugin give each container these mounts beside the device.
// berth's agent passes its stand-in for fusermount in this way.
func WithMounts(mounts ...*pluginapi.Mount) Option {
	return func(o *options) { o.mounts = mounts }
}

// WithRoot names the directory that holds the block device plugin's ledger and
// the Pools in force. The default is /var/lib/berth. Containers get their disks
// through links in it, so the container runtime must see it at the same path.
func WithRoot(dir string) Option {
	return func(o *options) { o.root = dir }
}

// WithPool has the block device plugin put this Pool in force when it starts,
// beside the root's others, and offer only its disks. Its node selector is not read.
func WithPool(pool v1alpha1.Pool) Option {
	return func(o *options) { o.pool = pool.DeepCopy() }
}

// WithLedger has the block device plugin use a ledger that its process has open
// already and shares with its CSI and DRA drivers. WithRoot and WithPool then do not apply.
func WithLedger(ledger Ledger) Option {
	return func(o *options) { o.ledger = ledger }
}
