// Package iolimit caps the I/O that a node's pods do to a device, by the io.max
// of the cgroup above them all. It never creates a cgroup, or enables a controller.
package iolimit

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/model/placement"
)

// Tree is the directory where cgroup v2 is mounted.
type Tree string

// Host is this machine's Tree.
const Host Tree = "/sys/fs/cgroup"

// podParents are the cgroups that kubelets keep their pods under. A berth with
// a kubelet directory of its own has one with a suffix.
var podParents = []string{"kubepods.slice", "kubepods", "kubepods_*", "kubelet.slice/kubelet-kubepods.slice"}

// files returns the io.max of each kubelet's pods.
func (t Tree) files() (files []string, _ error) {
	if _, err := os.Stat(filepath.Join(string(t), "cgroup.controllers")); err != nil {
		return nil, fmt.Errorf("%s is not cgroup v2", t)
	}
	var directories []string
	for _, parent := range podParents {
		found, _ := filepath.Glob(filepath.Join(string(t), parent)) // The patterns are valid.
		directories = append(directories, found...)
	}
	for _, directory := range directories {
		file := filepath.Join(directory, "io.max")
		if _, err := os.Stat(file); err != nil {
			return nil, fmt.Errorf("the io controller is not enabled for %s", directory)
		}
		files = append(files, file)
	}
	if len(files) == 0 {
		return nil, fmt.Errorf("%s has no cgroup of pods (%s)", t, strings.Join(podParents, ", "))
	}
	return files, nil
}

// Set puts limits in force, in place of the device's others. Where none can be
// set, having none is no error.
func (t Tree) Set(device blockdev.Number, limits placement.IOLimits) error {
	return t.eachDiffering(device, limits, func(file string) error {
		return os.WriteFile(file, []byte(line(device, limits)), 0)
	})
}

// Check says why the limits are not in force, if they are not. It writes nothing.
func (t Tree) Check(device blockdev.Number, limits placement.IOLimits) error {
	return t.eachDiffering(device, limits, func(file string) error {
		return fmt.Errorf("%s lacks %q: it is read-only to berth, or the device is a partition", file, line(device, limits))
	})
}

func (t Tree) eachDiffering(device blockdev.Number, limits placement.IOLimits, do func(file string) error) error {
	files, err := t.files()
	if err != nil && limits != (placement.IOLimits{}) {
		return err
	}
	for _, file := range files {
		text, err := os.ReadFile(file)
		if err != nil {
			return err
		}
		present := line(device, placement.IOLimits{})
		for entry := range strings.Lines(string(text)) {
			if strings.HasPrefix(entry, device.String()+" ") {
				present = strings.TrimSpace(entry)
			}
		}
		if present != line(device, limits) {
			if err := do(file); err != nil {
				return err
			}
		}
	}
	return nil
}

// line is as the kernel prints it.
func line(device blockdev.Number, l placement.IOLimits) string {
	rate := func(n int64) string {
		if n == 0 {
			return "max"
		}
		return strconv.FormatInt(n, 10)
	}
	return fmt.Sprintf("%s rbps=%s wbps=%s riops=%s wiops=%s", device,
		rate(l.ReadBytesPerSecond), rate(l.WriteBytesPerSecond), rate(l.ReadIOPS), rate(l.WriteIOPS))
}
