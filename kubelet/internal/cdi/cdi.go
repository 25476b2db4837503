// Package cdi turns CDI devices into the variables, device nodes and mounts of a
// CRI request, because containerd 1.6 drops them silently. What CRI cannot express
// it leaves to a runtime that has CDI, or refuses. It never drops a device.
package cdi

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	"sigs.k8s.io/yaml"
	specs "tags.cncf.io/container-device-interface/specs-go"

	"berth.io/berth/kubelet/internal/cri"
	"berth.io/berth/kubelet/internal/devices"
)

// Resolver resolves the devices of one node.
type Resolver struct {
	// Dirs hold the specifications. A later one outranks an earlier.
	Dirs []string
	// RuntimeHasCDI says that the runtime resolves CDI devices too.
	RuntimeHasCDI bool
}

// StandardDirs are those that runtimes read.
func StandardDirs() []string { return []string{"/etc/cdi", "/var/run/cdi"} }

// Resolve replaces the CDI devices of edits with what they stand for.
func (r Resolver) Resolve(edits *devices.Edits) error {
	if len(edits.CDIDevices) == 0 {
		return nil
	}
	known, unreadable := r.read()
	named, seen := edits.CDIDevices, map[*specs.Spec]bool{}
	edits.CDIDevices = nil
	for _, device := range named {
		found, ok := known[device.Name]
		if !ok {
			return errors.Join(fmt.Errorf("no specification in %s has the CDI device %s", strings.Join(r.Dirs, " or "), device.Name), unreadable)
		}
		if beyond := cmp.Or(beyondCRI(found.spec.ContainerEdits), beyondCRI(found.edits)); beyond != "" {
			if !r.RuntimeHasCDI {
				return fmt.Errorf("the CDI device %s has %s, which need a runtime with CDI, such as containerd 2", device.Name, beyond)
			}
			edits.CDIDevices = append(edits.CDIDevices, device)
			continue
		}
		var err error
		if !seen[found.spec] {
			seen[found.spec], err = true, apply(edits, found.spec.ContainerEdits)
		}
		if err := cmp.Or(err, apply(edits, found.edits)); err != nil {
			return fmt.Errorf("the CDI device %s: %w", device.Name, err)
		}
	}
	return nil
}

// HostPaths returns the device nodes of one CDI device, and the sources of its mounts.
func (r Resolver) HostPaths(name string) (nodes, sources []string) {
	known, _ := r.read() // Resolve reports a device that is missing.
	edits := known[name].edits
	for _, node := range edits.DeviceNodes {
		if node != nil {
			nodes = append(nodes, cmp.Or(node.HostPath, node.Path))
		}
	}
	for _, m := range edits.Mounts {
		if m != nil {
			sources = append(sources, m.HostPath)
		}
	}
	return nodes, sources
}

type definition struct {
	spec  *specs.Spec
	edits specs.ContainerEdits
}

// read returns the devices by name, and what is wrong with the files that it passed over.
func (r Resolver) read() (known map[string]definition, unreadable error) {
	known = map[string]definition{}
	for _, dir := range r.Dirs {
		entries, _ := os.ReadDir(dir) // Most machines lack some.
		for _, entry := range entries {
			if extension := filepath.Ext(entry.Name()); extension != ".json" && extension != ".yaml" {
				continue
			}
			path, spec := filepath.Join(dir, entry.Name()), new(specs.Spec)
			text, err := os.ReadFile(path)
			if err = cmp.Or(err, yaml.UnmarshalStrict(text, spec)); err != nil {
				unreadable = errors.Join(unreadable, fmt.Errorf("%s: %w", path, err))
				continue
			}
			for _, device := range spec.Devices {
				known[spec.Kind+"="+device.Name] = definition{spec, device.ContainerEdits}
			}
		}
	}
	return known, unreadable
}

// beyondCRI names the first kind of edit that a CRI request cannot carry.
func beyondCRI(e specs.ContainerEdits) string {
	switch {
	case len(e.Hooks) > 0:
		return "hooks"
	case len(e.NetDevices) > 0:
		return "network devices"
	case e.IntelRdt != nil || len(e.AdditionalGIDs) > 0:
		return "RDT settings or additional groups"
	case slices.ContainsFunc(e.Mounts, func(m *specs.Mount) bool { return m == nil || m.Type != "" && m.Type != "bind" && m.Type != "none" }):
		return "mounts that are not binds"
	case slices.ContainsFunc(e.DeviceNodes, func(n *specs.DeviceNode) bool { return n == nil || n.UID != nil || n.GID != nil }):
		return "device nodes with owners"
	}
	return ""
}

func apply(edits *devices.Edits, e specs.ContainerEdits) error {
	for _, variable := range e.Env {
		key, value, _ := strings.Cut(variable, "=")
		edits.Envs = slices.DeleteFunc(edits.Envs, func(old *runtimeapi.KeyValue) bool { return old.Key == key })
		edits.Envs = append(edits.Envs, &runtimeapi.KeyValue{Key: key, Value: []byte(value)})
	}
	for _, node := range e.DeviceNodes {
		device := &runtimeapi.Device{ContainerPath: node.Path, HostPath: cmp.Or(node.HostPath, node.Path), Permissions: cmp.Or(node.Permissions, "rwm")}
		i := slices.IndexFunc(edits.Devices, func(old *runtimeapi.Device) bool { return old.ContainerPath == node.Path })
		if i < 0 {
			edits.Devices = append(edits.Devices, device)
		} else if edits.Devices[i].HostPath != device.HostPath {
			return fmt.Errorf("another device is at %s", node.Path)
		}
	}
	for _, m := range e.Mounts {
		// The runtime would make an empty directory in its place.
		if _, err := os.Stat(m.HostPath); err != nil {
			return err
		}
		i := slices.IndexFunc(edits.Mounts, func(old *runtimeapi.Mount) bool { return old.ContainerPath == m.ContainerPath })
		if i < 0 {
			edits.Mounts = append(edits.Mounts, &runtimeapi.Mount{ContainerPath: m.ContainerPath, HostPath: m.HostPath, Readonly: slices.Contains(m.Options, "ro")})
		} else if edits.Mounts[i].HostPath != m.HostPath {
			return fmt.Errorf("another mount is at %s", m.ContainerPath)
		}
		if protective := cri.Protective(m.Options); len(protective) > 0 {
			if edits.MountOptions == nil {
				edits.MountOptions = map[string][]string{}
			}
			edits.MountOptions[m.ContainerPath] = append(edits.MountOptions[m.ContainerPath], protective...)
		}
	}
	return nil
}
