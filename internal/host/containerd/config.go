package containerd

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"berth.io/berth/internal/base/command"
	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/host/cgroup"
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
  netns_mounts_under_state_dir = true
  device_ownership_from_security_context = true
  enable_unprivileged_ports = true
  enable_unprivileged_icmp = true

[plugins."io.containerd.grpc.v1.cri".cni]
  bin_dir = %q
  conf_dir = %q

[plugins."io.containerd.grpc.v1.cri".registry]
  config_path = "/run/containerd/certs.d"

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
  runtime_type = "io.containerd.runc.v2"

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc.options]
  BinaryName = "/run/containerd/bin/crun"
  Root = "/run/containerd/crun"
  SystemdCgroup = false
`

// wrapperTemplate runs crun with a cgroup manager. With none, "kill --all" would signal
// nothing, so it signals the container's first process, which takes the rest of
// its PID namespace with it. Debian 12's crun refuses the version number that
// containerd 1.7 and later put on a bundle, though it reads the bundle.
//
// With no cgroup, nothing filters devices, so the root of a container that is not
// privileged is remounted nodev. crun clears that flag when it makes a root read-only, so
// the remount does that too. crun 1.8 cannot open a plain "/" as a target. A pod
// cannot forge the patterns, since JSON escapes its quotes.
const wrapperTemplate = `#!/bin/sh
manager=%s
edit='s/"ociVersion":"1\.[1-9][^"]*"/"ociVersion":"1.0.2"/g'
[ $manager != disabled ] || edit=$edit'
/{"allow":true,"access":"rwm"}/b
s|"mounts":\[|&{"destination":"/.","type":"none","source":"none","options":["remount","nodev"]},|
/"root":{"path":"rootfs","readonly":true}/!b
s//"root":{"path":"rootfs"}/
s/"options":\["remount","nodev"/&,"ro"/'
for arg; do
	shift
	[ "${last-}" != --bundle ] || sed -i "$edit" "$arg/config.json" || exit
	last=$arg
	[ "$manager $arg" = "disabled --all" ] || set -- "$@" "$arg"
done
exec /run/containerd/bin/crun.real --cgroup-manager=$manager "$@"
`

func (d *Daemon) wrapper() []byte {
	if d.Cgroups {
		return fmt.Appendf(nil, wrapperTemplate, cgroup.Cgroupfs)
	}
	return fmt.Appendf(nil, wrapperTemplate, "disabled")
}

// HasCgroups reports whether the containerd of dir was last started with Cgroups.
func HasCgroups(dir string) bool {
	wrapper, _ := os.ReadFile(filepath.Join(dir, "bin", "crun")) // It is missing before the first start.
	return bytes.Contains(wrapper, []byte("\nmanager="+cgroup.Cgroupfs+"\n"))
}

// configure writes every file that containerd reads.
func (d *Daemon) configure() error {
	crun, err := command.Find("crun")
	if err != nil {
		return err
	}
	plugins, networks, err := d.cniDirectories()
	if err != nil {
		return err
	}
	network, err := d.networkConfig()
	if err != nil {
		return err
	}
	link := filepath.Join(d.Dir, "bin", "crun.real")
	err = errors.Join(
		d.write("config.toml", fmt.Appendf(nil, configTemplate, sandboxImage, plugins, networks), 0o600),
		d.write("cni/berth.conflist", network, 0o600),
		d.write("bin/crun", d.wrapper(), 0o700),
	)
	if target, _ := os.Readlink(link); err != nil || target == crun {
		return err
	}
	_ = os.Remove(link) // Symlink reports a link that is still there.
	return os.Symlink(crun, link)
}

func (d *Daemon) write(name string, data []byte, mode os.FileMode) error {
	path := filepath.Join(d.Dir, name)
	if old, _ := os.ReadFile(path); bytes.Equal(old, data) {
		return nil
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	return durable.WriteFile(path, data, mode)
}
