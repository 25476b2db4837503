package storage

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/ledger"
)

// A kubelet whose filesystem failed to mount makes a new, empty pods directory. So a
// pod's absence proves it gone only from the directory that it was in.

var errOtherPodsDirectory = errors.New("the kubelet's pods directory is not the one that it was last seen in; " +
	"if the kubelet's filesystem is not mounted, mount it, and if the pod has gone, use berth disk wipe")

// podsStamp returns the stamp of the directory that a pod's is in, or zero if the pod's is not there.
func podsStamp(podDirectory string) durable.Stamp {
	before := stampOf(filepath.Dir(podDirectory))
	if _, err := os.Lstat(podDirectory); err != nil || before != stampOf(filepath.Dir(podDirectory)) {
		return durable.Stamp{}
	}
	return before
}

// podDirectories returns those whose going lets a disk be released.
func (c Config) podDirectories(record ledger.Disk) (directories []string) {
	if record.PodDirectory != "" {
		return []string{record.PodDirectory}
	}
	if record.Tenancy.Phase == model.Ended && c.KubeletDir != "" {
		for _, pod := range podsOf(record) {
			directories = append(directories, filepath.Join(c.KubeletDir, "pods", pod))
		}
	}
	return directories
}

// podsLeft says whether a disk's pods are provably gone. If they are only absent from
// another directory than theirs, the error says so.
func (c Config) podsLeft(record ledger.Disk) (bool, error) {
	directories := c.podDirectories(record)
	if len(directories) == 0 {
		return false, nil
	}
	pods := filepath.Dir(directories[0])
	before := stampOf(pods) // A filesystem may be mounted at any moment.
	if slices.ContainsFunc(directories, func(directory string) bool { return !gone(directory) }) {
		return false, nil
	}
	stamped := record.PodsStamp != durable.Stamp{}
	// A claim that has ended has the kubelet's word for it.
	if stamped && before == record.PodsStamp && before == stampOf(pods) || !stamped && record.Owner.Door == v1alpha1.DoorDRA {
		return true, nil
	}
	return false, fmt.Errorf("pod %s may still exist: %w", filepath.Base(directories[0]), errOtherPodsDirectory)
}

// left says whether the pod that has a disk by limit is provably gone.
func (c Config) left(record ledger.Disk) bool {
	left, _ := c.podsLeft(record)
	return left && record.PodDirectory != ""
}

// strayed says why a disk is set aside, if its pods are absent and not provably gone.
func (c Config) strayed(record ledger.Disk) error {
	_, err := c.podsLeft(record)
	return err
}

// stampPods records which directory the pods of held disks are in. At a start it does so for
// all, since the directory may have been copied. Later, a pod's directory may be one that a
// kubelet on an empty directory made only to fail the pod, so a stamp is left to BindDisks to change.
func (c *Core) stampPods(starting bool) {
	for id, seen := range c.ledger.State().Disks {
		if !starting && seen.PodsStamp != (durable.Stamp{}) {
			continue
		}
		for _, directory := range c.config.podDirectories(seen) {
			stamp := podsStamp(directory)
			if stamp == (durable.Stamp{}) || stamp == seen.PodsStamp {
				continue
			}
			err := c.commit(func(state ledger.State) error {
				if record := state.Disks[id]; record.Owner == seen.Owner && record.PodsStamp == seen.PodsStamp {
					record.PodsStamp = stamp
					state.PutDisk(record)
				}
				return nil
			})
			if err != nil && starting { // Run tries again.
				c.config.Log.Warn("cannot record where a disk's pod is", "disk", id, "error", err)
			}
			break
		}
	}
}

// noteStrays tells the log and the doors of the disks by limit that strayed sets aside, or no longer does.
func (c *Core) noteStrays() {
	for id, record := range c.ledger.State().Disks {
		if record.PodDirectory == "" {
			continue
		}
		c.mu.Lock()
		noted := errors.Is(c.obstacles[id], errOtherPodsDirectory)
		c.mu.Unlock()
		if err := c.config.strayed(record); err != nil || noted {
			c.obstruct(id, err)
		}
	}
}
