package storage

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"berth.io/berth/internal/host/kubeletdir/checkpoint"
)

// relocatePods makes the files of a kubelet and a runtime under the root follow it, before either starts.
func (c Config) relocatePods() error {
	kubeletDir := filepath.Join(c.Root, "kubelet")
	if _, own := within(c.Root, c.KubeletDir); own {
		kubeletDir = c.KubeletDir
	}
	if c.root.Arrival == Copied {
		// These say which boot the device nodes and process IDs beside them are of.
		// In a copy those are the original's, so it must start as after a reboot.
		marks, _ := fs.Glob(os.DirFS(kubeletDir), "pods/*/volumes/kubernetes.io~csi/*/published") // The pattern is sound.
		for i := range marks {
			marks[i] = filepath.Join(kubeletDir, marks[i])
		}
		for _, mark := range append(marks, filepath.Join(c.Root, "containerd", "boot_id")) {
			if err := os.Remove(mark); err != nil && !errors.Is(err, fs.ErrNotExist) {
				return err
			}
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
			device.HostPath = c.root.relocate(device.GetHostPath())
		}
		for _, mount := range grant.Response.GetMounts() {
			mount.HostPath = c.root.relocate(mount.GetHostPath())
		}
	}
	return checkpoint.Write(plugins, grants)
}

// relocateLinks makes the checkpoint of a kubelet outside the root name the root's present links.
// It is done at every start: the one that found the root moved may have served no kubelet, and a
// kubelet that was running then writes back what it remembers.
func (c Config) relocateLinks() error {
	if _, own := within(c.Root, c.PluginDir); own || c.PluginDir == "" || len(c.root.FormerPaths) == 0 || c.root.CopyOf.find(c.Root) != "" {
		return nil
	}
	grants, _ := checkpoint.Read(c.PluginDir) // The kubelet reports one that is damaged.
	stale := false
	for _, grant := range grants {
		for _, device := range grant.Response.GetDevices() {
			now := c.root.follow(c.root.FormerPaths, device.GetHostPath())
			if _, err := os.Lstat(device.GetHostPath()); errors.Is(err, fs.ErrNotExist) && now != device.GetHostPath() && filepath.Dir(now) == c.linkDir() {
				device.HostPath, stale = now, true
			}
		}
	}
	if !stale {
		return nil
	}
	c.Log.Warn("the kubelet's checkpoint named disks under the root's former path; restart the kubelet if it is running", "directory", c.PluginDir)
	return checkpoint.Write(c.PluginDir, grants)
}
