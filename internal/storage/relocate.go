package storage

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/host/kubeletdir/checkpoint"
	"berth.io/berth/internal/storage/disks"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
	"berth.io/berth/internal/storage/pool/file"
	"berth.io/berth/internal/storage/rootdir"
)

// recordRoot stores the identity. Only a root whose path has changed cannot go on without that.
func recordRoot(host disks.Host, root rootdir.Root) error {
	err := root.Save()
	if err != nil && host.Root.Stale == 0 {
		host.Log.Warn("cannot record the root's identity", "error", err)
		return nil
	}
	return err
}

// completeArrival stores the paths that follow from the root's own, and then forgets how it arrived.
func (e *Engine) completeArrival() error {
	host := e.Disks.Host
	if host.Root.Stale > 0 {
		if err := e.ledger.Commit(func(state ledger.State) error { host.Root.RelocateState(state); return nil }); err != nil {
			return err
		}
		if err := relocatePods(host); err != nil {
			return err
		}
		if len(e.Pools()) > 0 {
			if err := pool.Save(host.Root, e.Pools()); err != nil {
				return err
			}
		}
	}
	return recordRoot(host, host.Root.Settled())
}

// RelocatePools returns those of a control plane's Pools whose directories lie
// under a former path of the root, with their present ones. It changes nothing.
func RelocatePools(root string, pools []*v1alpha1.Pool) ([]*v1alpha1.Pool, error) {
	config, err := Config{Root: root}.withDefaults()
	if err != nil {
		return nil, err
	}
	host, err := config.identify()
	if err != nil {
		return nil, err
	}
	return file.Relocate(host.Root, pools), nil
}

// relocatePods makes the files of a kubelet and a runtime under the root follow it, before either starts.
func relocatePods(host disks.Host) error {
	kubeletDir := filepath.Join(host.Root.Path, "kubelet")
	if _, own := rootdir.Within(host.Root.Path, host.Kubelet.Dir); own {
		kubeletDir = host.Kubelet.Dir
	}
	if host.Root.Arrival == rootdir.Copied {
		// These say which boot the device nodes and process IDs beside them are of.
		// In a copy those are the original's, so it must start as after a reboot.
		marks, _ := fs.Glob(os.DirFS(kubeletDir), "pods/*/volumes/kubernetes.io~csi/*/published") // The pattern is sound.
		for i := range marks {
			marks[i] = filepath.Join(kubeletDir, marks[i])
		}
		if err := files.Remove(append(marks, filepath.Join(host.Root.Path, "containerd", "boot_id"))...); err != nil {
			return err
		}
	}
	// A pod's disks by limit are named by their links under the root.
	plugins := filepath.Join(kubeletDir, "device-plugins")
	grants, _ := checkpoint.Read(plugins) // The kubelet reports one that is damaged.
	if len(grants) == 0 {
		return nil
	}
	for _, grant := range grants {
		for _, device := range grant.Response.GetDevices() {
			device.HostPath = host.Root.Relocate(device.GetHostPath())
		}
		for _, mount := range grant.Response.GetMounts() {
			mount.HostPath = host.Root.Relocate(mount.GetHostPath())
		}
	}
	return checkpoint.Write(plugins, grants)
}

// relocateLinks makes the checkpoint of a kubelet outside the root name the root's present links.
// It is done at every start: the one that found the root moved may have served no kubelet, and a
// kubelet that was running then writes back what it remembers.
func relocateLinks(host disks.Host) error {
	if _, own := rootdir.Within(host.Root.Path, host.Kubelet.PluginDir); own || host.Kubelet.PluginDir == "" || len(host.Root.FormerPaths) == 0 || host.Root.CopyOf.Find(host.Root.Path) != "" {
		return nil
	}
	grants, _ := checkpoint.Read(host.Kubelet.PluginDir) // The kubelet reports one that is damaged.
	stale := false
	for _, grant := range grants {
		for _, device := range grant.Response.GetDevices() {
			now := host.Root.Follow(host.Root.FormerPaths, device.GetHostPath())
			if _, err := os.Lstat(device.GetHostPath()); errors.Is(err, fs.ErrNotExist) && now != device.GetHostPath() && filepath.Dir(now) == host.Root.LinkDir() {
				device.HostPath, stale = now, true
			}
		}
	}
	if !stale {
		return nil
	}
	host.Log.Warn("the kubelet's checkpoint named disks under the root's former path; restart the kubelet if it is running", "directory", host.Kubelet.PluginDir)
	return checkpoint.Write(host.Kubelet.PluginDir, grants)
}
