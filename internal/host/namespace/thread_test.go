package namespace_test

import (
	"errors"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/host/namespace"
	"berth.io/berth/internal/testbed"
)

func TestWhatADisposableThreadEntersReachesNothingElse(t *testing.T) {
	dir := t.TempDir()
	for range 20 {
		err := namespace.Disposable(func() error {
			// A working directory of the thread's own needs no privilege, unlike a namespace.
			return errors.Join(unix.Unshare(unix.CLONE_FS), unix.Chdir(dir), errors.New("its own error"))
		})
		testbed.WantEqual(t, "the error", err.Error(), "its own error")
		for _, link := range []string{"/proc/self/cwd", "/proc/thread-self/cwd"} {
			if got, err := os.Readlink(link); got == dir || err != nil {
				t.Fatalf("%s is %s (%v)", link, got, err)
			}
		}
	}
}
