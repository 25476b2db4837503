package lvm2

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
)

// lvm writes past the page cache, and never asks a drive to empty its own. Neither
// its metadata nor what pvmove has copied would be sure to outlast a power cut.

// flush makes what was written to the devices durable, and returns each one's error.
func flush(paths []string) []error {
	failures := make([]error, len(paths))
	var flushing sync.WaitGroup
	for i, path := range paths {
		flushing.Go(func() {
			device, err := os.Open(path)
			if err == nil {
				err = errors.Join(device.Sync(), device.Close())
			}
			failures[i] = err
		})
	}
	flushing.Wait()
	return failures
}

// flushMetadata needs only one disk to answer: each has a copy, and lvm goes by the newest.
func (t Tool) flushMetadata() error {
	if failures := flush(t.Devices); !slices.Contains(failures, nil) {
		return fmt.Errorf("make lvm's change durable: %w", errors.Join(failures...))
	}
	return nil
}

// flushOthers makes sure of what has been moved off a disk, which itself may be failing.
func (t Tool) flushOthers(path string) error {
	others := slices.DeleteFunc(slices.Clone(t.Devices), func(other string) bool { return other == path })
	if err := errors.Join(flush(others)...); err != nil {
		return fmt.Errorf("make what left %s durable: %w", path, err)
	}
	return nil
}
