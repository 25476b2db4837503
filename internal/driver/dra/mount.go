package dra

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/host/teardown"
)

// dataDir is the directory of a disk that containers get. It does not exist
// while the disk is unmounted, so nothing can then be written to the node's own.
const dataDir = "data"

func mountDir(kubeletDir string, claim types.UID) string {
	return filepath.Join(pluginDir(kubeletDir), "mounts", string(claim))
}

func (d *Driver) mountPoint(claim types.UID, p part) string {
	return filepath.Join(mountDir(string(d.kubelet), claim), p.name)
}

func (d *Driver) mount(claim types.UID, p part) error {
	target := d.mountPoint(claim, p)
	err := d.core.Claims.Use(p.disk.ID, func(device string) error {
		number, _ := blockdev.NumberAt(device)
		if mounted, err := filesystem.At(target); err != nil || mounted != nil && mounted.Device == number {
			return err
		}
		// What is there is the same disk from before it was unplugged.
		if err := errors.Join(filesystem.Unmount(target), os.MkdirAll(target, 0o700)); err != nil {
			return err
		}
		return d.core.Claims.Mount(p.disk.ID, device, target, []string{"nosuid", "nodev"})
	})
	if err != nil {
		return err
	}
	// No fsGroup reaches a DRA driver, so any user may write, as to an emptyDir.
	root, err := os.OpenRoot(target)
	if err != nil {
		return err
	}
	defer root.Close()
	if _, err := root.Lstat(dataDir); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	const draft = dataDir + ".new"
	return errors.Join(root.MkdirAll(draft, 0o777), root.Chmod(draft, 0o777), root.Rename(draft, dataDir))
}

// unmount removes a claim's mounts and their directories, and never anything inside one.
func unmount(dir string) error {
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	for _, entry := range entries {
		target := filepath.Join(dir, entry.Name())
		err = errors.Join(err, filesystem.Release(target), os.Remove(target))
	}
	if err != nil {
		return err
	}
	return os.Remove(dir)
}

// UnmountAll unmounts the formatted disks of a node whose pods have been stopped.
// Their claims keep them, and the next prepare mounts them again.
func UnmountAll(kubeletDir string) error {
	// One that a process of the machine still uses goes too.
	if err := teardown.DetachBelow(mountDir(kubeletDir, "")); err != nil {
		return err
	}
	claims, err := os.ReadDir(mountDir(kubeletDir, ""))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	for _, claim := range claims {
		err = errors.Join(err, unmount(mountDir(kubeletDir, types.UID(claim.Name()))))
	}
	return err
}
