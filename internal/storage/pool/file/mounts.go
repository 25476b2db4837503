package file

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/coreos/go-systemd/v22/unit"
	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/storage/pool"
	"berth.io/berth/internal/storage/rootdir"
)

// onRootMount says whether a directory is on the root's mount, or on that
// beneath it where the root is bound onto itself.
func onRootMount(root, directory string) bool {
	id := mountOf(directory)
	return id != 0 && sameFilesystem(root, directory) && (id == mountOf(root) || id == mountOf(filepath.Dir(root)))
}

// mountOf returns zero if the kernel does not say.
func mountOf(path string) uint64 {
	var stat unix.Statx_t
	if unix.Statx(unix.AT_FDCWD, path, 0, unix.STATX_MNT_ID, &stat) != nil || stat.Mask&unix.STATX_MNT_ID == 0 {
		return 0
	}
	return stat.Mnt_id
}

// unmountedAbove returns a mount point at or above a directory that the machine's
// fstab or a mount unit names, and that has nothing mounted on it, or else "".
func unmountedAbove(host, directory string) (point, namedBy string) {
	listed := fstabPoints(host)
	for point := filepath.Clean(directory); point != filepath.Dir(point); point = filepath.Dir(point) {
		namedBy := "/etc/fstab"
		if !listed[point] {
			if namedBy = mountUnit(host, point); namedBy == "" {
				continue
			}
		}
		// The trailing dot makes an automount happen.
		if id := mountOf(host + point + "/."); id == 0 || id == mountOf(host+filepath.Dir(point)) {
			return point, namedBy
		}
	}
	return "", ""
}

func fstabPoints(host string) map[string]bool {
	points := map[string]bool{}
	text, _ := os.ReadFile(host + "/etc/fstab") // A machine need not have one.
	for line := range strings.Lines(string(text)) {
		if fields := strings.Fields(line); len(fields) >= 3 && !strings.HasPrefix(fields[0], "#") {
			points[filepath.Clean(strings.NewReplacer(`\040`, " ", `\011`, "\t", `\134`, `\`).Replace(fields[1]))] = true
		}
	}
	return points
}

// mountUnit returns the name of the systemd unit for a mount point, if the administrator has
// written or enabled one and not masked it. Distributions ship units that they do not use.
func mountUnit(host, point string) string {
	name := unit.UnitNamePathEscape(point) + ".mount"
	for _, dir := range []string{host + "/etc/systemd/system", host + "/run/systemd/system"} {
		wants, _ := filepath.Glob(dir + "/*.wants") // The patterns are sound.
		requires, _ := filepath.Glob(dir + "/*.requires")
		for _, place := range slices.Concat([]string{dir}, wants, requires) {
			path := filepath.Join(place, name)
			if target, _ := os.Readlink(path); target == os.DevNull {
				return ""
			}
			if _, err := os.Lstat(path); err == nil {
				return name
			}
		}
	}
	return ""
}

// hidden says whether the machine has a pool in a directory that berth's
// container was given before the pool's filesystem was mounted.
func (p *Pool) hidden(directory string) bool {
	there := p.Directories.HostRoot + directory
	if id := mountOf(directory); id == 0 || id == mountOf("/") || rootdir.SameFile(there, directory) {
		return false
	}
	_, unmarked := readMarker(there)
	return unmarked == nil || holdsImages(there)
}

// watchMounts fails once a pool's filesystem is mounted where only a new container can see it.
func (p *Pool) watchMounts(ctx context.Context) (err error) {
	if p.Directories.HostRoot == "" {
		return nil
	}
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	async.Every(ctx, pool.TendPeriod, func() {
		for directory := range directoriesOf(p.Disks.Survey().Pools, p.Ledger.State()) {
			if p.hidden(directory) {
				err = fmt.Errorf("the filesystem of %s has been mounted since this container started, so the agent restarts to see it", directory)
				stop()
			}
		}
	})
	return err
}
