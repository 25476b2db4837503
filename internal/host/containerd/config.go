package containerd

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/prometheus/procfs"

	"berth.io/berth/internal/base/durable"
)

// configTemplate is in format 2, which containerd 1.6 to 2.x all read.
const configTemplate = `version = 2
root = "/run/containerd/root"
state = "/run/containerd/state"
imports = []
disabled_plugins = [
  "io.containerd.nri.v1.nri",
  "io.containerd.snapshotter.v1.aufs",
  "io.containerd.snapshotter.v1.btrfs",
  "io.containerd.snapshotter.v1.devmapper",
  "io.containerd.snapshotter.v1.zfs",
]

[grpc]
  address = "/run/containerd/containerd.sock"

[debug]
  level = "warn"

[plugins."io.containerd.internal.v1.opt"]
  path = "/run/containerd/opt"

[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = %q
  restrict_oom_score_adj = true
  disable_hugetlb_controller = false
  netns_mounts_under_state_dir = %t
  device_ownership_from_security_context = true
  enable_selinux = true
  enable_unprivileged_ports = true
  enable_unprivileged_icmp = true

[plugins."io.containerd.grpc.v1.cri".cni]
  bin_dir = %q
  conf_dir = %q

[plugins."io.containerd.grpc.v1.cri".registry]
  config_path = "/run/containerd/certs.d"

[plugins."io.containerd.grpc.v1.cri".containerd]
  default_runtime_name = %q
`

// configuration is the files that containerd reads as it starts.
type configuration struct{ main, network []byte }

const (
	mainFile    = "config.toml"
	networkFile = "cni/berth.conflist"
)

func (d *Daemon) configuration() (c configuration, _ error) {
	plugins, networks, err := d.cniDirectories()
	if err != nil {
		return c, err
	}
	c.main = fmt.Appendf(nil, configTemplate, sandboxImage, d.Network != Machine, plugins, networks, defaultHandler)
	c.main = append(c.main, d.handlerConfig()...)
	c.network, err = d.networkConfig()
	return c, err
}

// configure writes every file that containerd reads. It first ends a containerd that was started
// otherwise, so that the files always describe the one that runs. That one's containers go on.
func (d *Daemon) configure(ctx context.Context) error {
	c, err := d.configuration()
	if err != nil {
		return err
	}
	if pid, running := d.runningPID(); running {
		if change := d.change(pid, c); change != "" {
			d.Log.Info("restarting containerd, and leaving its pods running", "changed", change)
			if err := d.end(pid); err != nil {
				return err
			}
		}
	}
	return errors.Join(d.write(mainFile, c.main, 0o600), d.write(networkFile, c.network, 0o600), d.writeRuntimes(ctx))
}

// change names what a new containerd would have, and the one that runs does not.
func (d *Daemon) change(pid int, c configuration) string {
	switch {
	case !d.holds(mainFile, c.main):
		return "its configuration"
	case !d.holds(networkFile, c.network):
		return "the network"
	case HasCgroups(d.Dir) != d.Cgroups:
		return "the use of cgroups"
	}
	var variables []string
	process, err := procfs.NewProc(pid)
	if err == nil {
		variables, err = process.Environ()
	}
	if err == nil && !slices.Equal(pullSettings(variables), pullSettings(os.Environ())) {
		return "the proxy or the certificate authorities"
	}
	return ""
}

// pullSettings returns the variables that say how to reach a registry.
func pullSettings(variables []string) []string {
	return slices.DeleteFunc(slices.Sorted(slices.Values(variables)), func(v string) bool {
		name, _, _ := strings.Cut(strings.ToUpper(v), "=")
		return !slices.Contains([]string{"HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "SSL_CERT_FILE", "SSL_CERT_DIR"}, name)
	})
}

func (d *Daemon) holds(name string, data []byte) bool {
	old, _ := os.ReadFile(filepath.Join(d.Dir, name)) // It is missing before the first start.
	return bytes.Equal(old, data)
}

func (d *Daemon) write(name string, data []byte, mode os.FileMode) error {
	if d.holds(name, data) {
		return nil
	}
	path := filepath.Join(d.Dir, name)
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	return durable.WriteFile(path, data, mode)
}
