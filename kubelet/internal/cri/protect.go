package cri

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// CRI has no mount options, and an OCI runtime gives a bind mount exactly those of the
// container's specification: crun always, and runc at least for one that is read-only.
// So they are added to that, between the container's creation and its start.

const noDev = "nodev"

// Protective returns those of the options that keep a container from doing something.
func Protective(options []string) []string {
	return slices.DeleteFunc(slices.Clone(options), func(o string) bool { return o != "noexec" && o != "nosuid" && o != noDev })
}

// protectionOf returns the protective options of the mount that holds path.
func protectionOf(path string) (options []string, err error) {
	var stat unix.Statfs_t
	if err := unix.Statfs(path, &stat); errors.Is(err, fs.ErrNotExist) && path != filepath.Dir(path) {
		return protectionOf(filepath.Dir(path)) // The runtime makes it there.
	} else if err != nil {
		return nil, &fs.PathError{Op: "statfs", Path: path, Err: err}
	}
	for flag, option := range map[int64]string{unix.ST_NOEXEC: "noexec", unix.ST_NOSUID: "nosuid", unix.ST_NODEV: noDev} {
		if stat.Flags&flag != 0 {
			options = append(options, option)
		}
	}
	slices.Sort(options)
	return options, nil
}

// protection is what a container's bind mounts must have.
type protection struct {
	// options and devices are by the path in the container.
	options map[string][]string
	// devices marks the mounts that are there in order to give devices.
	devices map[string]bool
	// noDevices says that no other may, since nothing else keeps the container from opening a node that it finds.
	noDevices bool
	nodeDir   string
}

func protectionFor(spec ContainerSpec, privileged bool) (protection, error) {
	p := protection{options: map[string][]string{}, devices: map[string]bool{}, noDevices: spec.Sandbox.Cgroup == "" && !privileged, nodeDir: spec.NodeDir}
	for _, m := range spec.Mounts {
		options, err := protectionOf(m.HostPath)
		if err != nil {
			return p, err
		}
		target := filepath.Clean(m.ContainerPath)
		p.options[target] = slices.Concat(options, spec.MountOptions[m.ContainerPath])
		p.devices[target] = !slices.Contains(spec.VolumePaths, m.HostPath) && givesDevices(m.HostPath)
	}
	return p, nil
}

func givesDevices(path string) bool {
	path, _ = filepath.EvalSymlinks(path) // One that is missing gives none.
	info, err := os.Stat(path)
	return err == nil && (info.Mode()&fs.ModeDevice != 0 || strings.HasPrefix(path+"/", "/dev/"))
}

// refusal is for a runtime that takes no options. Only those that were asked for count, and not those that a node's own filesystems happen to have.
func (p protection) refusal(spec ContainerSpec) error {
	for _, m := range spec.Mounts {
		asked := spec.MountOptions[m.ContainerPath]
		if slices.Contains(spec.VolumePaths, m.HostPath) {
			own, _ := protectionOf(filepath.Dir(m.HostPath)) // Without it, more is refused.
			asked = slices.DeleteFunc(p.options[filepath.Clean(m.ContainerPath)], func(o string) bool { return slices.Contains(own, o) })
		}
		if len(asked) > 0 {
			return fmt.Errorf("the mount at %s must be %s, which berth can ensure only under containerd", m.ContainerPath, strings.Join(asked, ", "))
		}
	}
	return nil
}

// add gives one of the specification's mounts the options that it lacks.
func (p protection) add(mount object) (changed bool, err error) {
	var target string
	var options []string
	if err := json.Unmarshal(mount["destination"], &target); err != nil {
		return false, err
	}
	if json.Unmarshal(mount["options"], &options) != nil || !slices.Contains(options, "bind") && !slices.Contains(options, "rbind") {
		return false, nil
	}
	target = filepath.Clean(target)
	wanted := slices.Clone(p.options[target])
	if p.noDevices && !p.devices[target] {
		wanted = append(wanted, noDev)
	}
	for _, option := range wanted {
		if !slices.Contains(options, option) {
			options, changed = append(options, option), true
		}
	}
	mount["options"], err = json.Marshal(options)
	return changed, err
}

// protect applies p to a container that has not started, with the volumes that its image declares.
func (r *Runtime) protect(ctx context.Context, id string, p protection) error {
	spec, err := r.readSpec(ctx, id)
	if err != nil {
		return err
	}
	var mounts []object
	if err := json.Unmarshal(spec.fields["mounts"], &mounts); err != nil {
		return err
	}
	changed := false
	for _, mount := range mounts {
		added, err := p.add(mount)
		if err != nil {
			return err
		}
		changed = changed || added
	}
	if p.noDevices {
		nodes, err := bindDevices(spec, p.nodeDir)
		if err != nil {
			return err
		}
		mounts, changed = append(mounts, nodes...), changed || len(nodes) > 0
	}
	if spec.fields["mounts"], err = json.Marshal(mounts); err != nil || !changed {
		return err
	}
	return r.writeSpec(ctx, id, spec)
}

// checkDevicesClosed fails if the runtime, as it made a sandbox, would let a container open a
// device node in its image: if it neither makes cgroups, which filter devices, nor mounts images nodev.
func (r *Runtime) checkDevicesClosed(ctx context.Context, sandboxID string) error {
	pid, err := r.SandboxPID(ctx, sandboxID)
	if err != nil {
		return err
	}
	if stat := new(unix.Statfs_t); pid > 0 && unix.Statfs(fmt.Sprintf("/proc/%d/root", pid), stat) == nil && stat.Flags&unix.ST_NODEV != 0 {
		return nil
	}
	if process, err := procfs.NewProc(pid); err == nil {
		if groups, _ := process.Cgroups(); filtersDevices(groups, sandboxID) {
			return nil
		}
	}
	return errors.New("the container runtime neither puts containers in cgroups nor mounts their images nodev, so a device node in an image " +
		"would open any disk: turn on the runtime's cgroups and run berth in its PID namespace, or leave out --cri-socket")
}

// filtersDevices reports whether a process has a cgroup of its container's own, in the hierarchy that filters devices.
func filtersDevices(groups []procfs.Cgroup, id string) bool {
	i := slices.IndexFunc(groups, func(g procfs.Cgroup) bool { return slices.Contains(g.Controllers, "devices") })
	if len(groups) == 1 && groups[0].HierarchyID == 0 {
		i = 0
	}
	return i >= 0 && strings.Contains(groups[i].Path, id)
}
