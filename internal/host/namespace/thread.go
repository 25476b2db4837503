package namespace

import (
	"os"
	"runtime"

	"golang.org/x/sys/unix"
)

// Disposable runs f on a thread that ends with it, so that nothing else ever
// runs in the namespaces that f enters.
func Disposable(f func() error) error {
	done := make(chan error)
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() != os.Getpid() {
			done <- f()
			return
		}
		// The main thread cannot end, and /proc/self describes it. Holding it
		// makes the second try land on another.
		defer runtime.UnlockOSThread()
		done <- Disposable(f)
	}()
	return <-done
}
