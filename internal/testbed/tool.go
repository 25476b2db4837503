package testbed

import (
	"os"
	"path/filepath"
	"runtime"
	"testing"

	"golang.org/x/sys/unix"
)

// Checkout returns the top directory of the source tree.
func Checkout() string {
	_, file, _, _ := runtime.Caller(0)
	return filepath.Join(filepath.Dir(file), "..", "..")
}

// Built returns the path of a file that make puts under bin/, such as "berth"
// or "tools/etcd". A missing one fails the test.
func Built(t testing.TB, name string) string {
	t.Helper()
	path := filepath.Join(Checkout(), "bin", name)
	if _, err := os.Stat(path); err != nil {
		t.Fatalf("%v: run make test-deps", err)
	}
	return path
}

// TempOnDisk is for a test that needs its files on a disk, though /tmp is memory, as on Debian 13. It must come before the test's first TempDir.
func TempOnDisk(t testing.TB) {
	var stat unix.Statfs_t
	if unix.Statfs(os.TempDir(), &stat) == nil && stat.Type == unix.TMPFS_MAGIC {
		t.Setenv("GOTMPDIR", "/var/tmp")
	}
}
