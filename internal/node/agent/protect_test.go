//go:build root

package agent_test

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/model/placement"
)

func TestNoRuntimesRemountClearsAVolumesProtection(t *testing.T) {
	n := newNode(t)
	n.filePool("64Mi")
	v, container := n.create("v", placement.Ext4, 0), t.TempDir()
	for _, readOnly := range []bool{false, true} {
		check(t, n.stage(v, "noexec", "nosuid", "nodev"))
		inner := filepath.Join(n.staging(v), "inner")
		check(t, os.MkdirAll(inner, 0o700))
		check(t, unix.Mount("tmpfs", inner, "tmpfs", 0, ""))
		check(t, n.publish(v, readOnly))
		check(t, unix.Unmount(inner, 0))

		check(t, unix.Mount(n.target(v), container, "", unix.MS_BIND|unix.MS_REC, ""))
		const all = unix.MS_NOEXEC | unix.MS_NOSUID | unix.MS_NODEV
		remount := func(flags uintptr) error {
			return unix.Mount("", container, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_RDONLY|flags, "")
		}
		for _, cleared := range []uintptr{unix.MS_NOEXEC, unix.MS_NOSUID, unix.MS_NODEV} {
			if err := remount(all &^ cleared); !errors.Is(err, unix.EPERM) {
				t.Errorf("clearing the flag %#x gave %v", cleared, err)
			}
		}
		check(t, remount(all))
		check(t, unix.Unmount(container, 0))
		n.unmount(v)
	}
}
