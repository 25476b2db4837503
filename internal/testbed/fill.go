package testbed

import (
	"errors"
	"os"
	"testing"

	"golang.org/x/sys/unix"
)

// Fill grows an empty file until its filesystem, of at most that size, has no free block.
func Fill(t testing.TB, ballast *os.File, filesystemBytes int64) {
	t.Helper()
	for size, step := int64(0), filesystemBytes; step >= 1024; {
		switch err := unix.Fallocate(int(ballast.Fd()), 0, size, step); {
		case errors.Is(err, unix.ENOSPC):
			step /= 2
		case err != nil:
			t.Fatal(err)
		default:
			size += step
		}
	}
}
