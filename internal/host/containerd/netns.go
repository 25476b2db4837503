package containerd

import (
	"errors"
	"path/filepath"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/host/namespace"
)

// machineNamespaces has the network namespaces of pods on the Machine network, since add-ons
// open them from their own containers. Those of other pods are in the state directory.
const machineNamespaces = "/var/run/netns"

// shareNetworkNamespaces makes what containerd mounts there show on the machine, and so outlast it.
// Like ip-netns(8), it leaves the directory a shared mount point for good: other programs use it too.
func (d *Daemon) shareNetworkNamespaces() error {
	if d.Network != Machine {
		return nil
	}
	if err := files.MakeDirs(machineNamespaces, 0o755); err != nil {
		return err
	}
	dir, err := filepath.EvalSymlinks(machineNamespaces)
	if err != nil {
		return err
	}
	return namespace.ShareAsMount(dir)
}

// removeNetworkNamespaces removes from the machine those of the sandboxes that containerd has lost. None may be running.
func (d *Daemon) removeNetworkNamespaces() (failures error) {
	type bundle struct {
		Linux struct{ Namespaces []struct{ Path string } }
	}
	ids, _ := files.Names(d.bundles()) // It is missing until the first pod.
	for _, id := range ids {
		spec, _ := files.ReadJSON[bundle](filepath.Join(d.bundles(), id, "config.json")) // It may be half made.
		for _, ns := range spec.Linux.Namespaces {
			if filepath.Dir(ns.Path) == machineNamespaces {
				_ = unix.Unmount(ns.Path, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW) // Remove reports one that stays.
				failures = errors.Join(failures, files.Remove(ns.Path))
			}
		}
	}
	return failures
}
