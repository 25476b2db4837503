package storage

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/pool/file"
)

// onRootMount says whether a directory is on the root's mount, or on that
// beneath it where the root is bound onto itself.
func onRootMount(root, directory string) bool {
	id := mountOf(directory)
	return id != 0 && file.SameFilesystem(root, directory) && (id == mountOf(root) || id == mountOf(filepath.Dir(root)))
}

// mountOf returns zero if the kernel does not say.
func mountOf(path string) uint64 {
	var stat unix.Statx_t
	if unix.Statx(unix.AT_FDCWD, path, 0, unix.STATX_MNT_ID, &stat) != nil || stat.Mask&unix.STATX_MNT_ID == 0 {
		return 0
	}
	return stat.Mnt_id
}

// unmountedAbove returns a mount point at or above a directory that the
// machine's fstab lists, and that has nothing mounted on it, or else "".
func unmountedAbove(host, directory string) string {
	text, _ := os.ReadFile(host + "/etc/fstab") // A machine need not have one.
	for line := range strings.Lines(string(text)) {
		fields := strings.Fields(line)
		if len(fields) < 3 || strings.HasPrefix(fields[0], "#") {
			continue
		}
		point := filepath.Clean(strings.NewReplacer(`\040`, " ", `\011`, "\t", `\134`, `\`).Replace(fields[1]))
		if _, above := within(point, directory); !above || point == "/" {
			continue
		}
		// The trailing dot makes an automount happen.
		if id := mountOf(host + point + "/."); id == 0 || id == mountOf(host+filepath.Dir(point)) {
			return point
		}
	}
	return ""
}

// hidden says whether the machine has a pool in a directory that berth's
// container was given before the pool's filesystem was mounted.
func (c *Core) hidden(directory string) bool {
	there := c.config.HostRoot + directory
	if id := mountOf(directory); id == 0 || id == mountOf("/") || sameFile(there, directory) {
		return false
	}
	_, unmarked := file.ReadMarker(there)
	return unmarked == nil || file.HoldsImages(there)
}

// watchMounts fails once a pool's filesystem is mounted where only a new container can see it.
func (c *Core) watchMounts(ctx context.Context) (err error) {
	if c.config.HostRoot == "" {
		return nil
	}
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	every(ctx, tendPeriod, func() {
		for directory := range c.View().directories() {
			if c.hidden(directory) {
				err = fmt.Errorf("the filesystem of %s has been mounted since this container started, so the agent restarts to see it", directory)
				stop()
			}
		}
	})
	return err
}
