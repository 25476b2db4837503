//go:build root

package share

import (
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m) }

func TestEvenRootCanNeitherWriteInAMountPointNorRenameIt(t *testing.T) {
	for want, seal := range map[string]func(int) error{
		"operation not permitted": Seal,
		// As before Linux 6.0.
		"read-only file system": func(int) error { return unix.ENOTTY },
	} {
		volume := filepath.Join(t.TempDir(), "volume")
		testbed.Check(t, makeWith(volume, seal), Make(volume))
		point := filepath.Join(volume, Premade)
		testbed.WantError(t, os.WriteFile(filepath.Join(point, "file"), nil, 0o600), want)
		testbed.WantError(t, os.Rename(point, point+"2"), want)
		dir, err := OpenDir(unix.AT_FDCWD, ".")
		testbed.Check(t, err)
		testbed.WantEqual(t, "whether an ordinary directory is sealed", Sealed(dir), false)
		file, err := os.Open(point)
		testbed.Check(t, err, unix.Close(dir))
		testbed.WantEqual(t, "whether it is sealed", Sealed(int(file.Fd())), true)
		testbed.Check(t, file.Close(), unix.Unmount(volume, 0), os.Remove(volume))
	}
}
