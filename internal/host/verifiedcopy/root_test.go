//go:build root

package verifiedcopy

import (
	"errors"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/testbed"
)

func TestOwnersDevicesAndPrivilegedAttributesAreCopiedAndCompared(t *testing.T) {
	from := sample(t)
	bindService := []byte{1, 0, 0, 2, 0, 4, 19: 0}
	testbed.Check(t,
		os.Chown(from, 999, 998), os.Lchown(from+"/dangling", 5, 6), os.Chown(from+"/twin", 7, 8), unix.Chmod(from+"/twin", 0o6750),
		unix.Mknod(from+"/null", unix.S_IFCHR|0o600, int(unix.Mkdev(1, 3))),
		unix.Setxattr(from+"/twin", "security.capability", bindService, 0), unix.Setxattr(from+"/base", "trusted.note", []byte("y"), 0),
	)
	wantCaught(t, from, ".", "owner", func(path string) error { return os.Chown(path, 0, -1) })
	wantCaught(t, from, "dangling", "owner", func(path string) error { return os.Lchown(path, -1, 0) })
	wantCaught(t, from, "twin", "extended", func(path string) error { return unix.Removexattr(path, "security.capability") })
	wantCaught(t, from, "base", "extended", func(path string) error { return unix.Removexattr(path, "trusted.note") })
	wantCaught(t, from, "null", "device number", func(path string) error {
		return errors.Join(os.Remove(path), unix.Mknod(path, unix.S_IFCHR|0o600, int(unix.Mkdev(1, 5))))
	})
}
