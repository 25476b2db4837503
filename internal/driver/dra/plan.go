package dra

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/utils/ptr"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/driver/device/generic"
	"berth.io/berth/internal/model/parameters"
	"berth.io/berth/internal/storage/report"
)

// defaultDirectory is where raw disks appear, by their names, unless devicePath is set.
const defaultDirectory = "/dev/berth/"

// part is one device of a claim, and how its containers get it.
type part struct {
	request, name string
	// One of disk and configured is set.
	disk       *report.Claimable
	configured *generic.Claimable
	// The rest concern a disk. It is mounted at target if it has a filesystem.
	target, fsType string
	readOnly       bool
}

// plan works out a claim's parts, and changes nothing.
func (d *Driver) plan(ctx context.Context, claim *resourceapi.ResourceClaim) (parts []part, err error) {
	disks, configured := d.core.View().Claimables(), d.configuredDevices()
	resolved, used := map[string]v1alpha1.DeviceParameters{}, map[string]int{}
	allocation := claim.Status.Allocation.Devices
	for _, result := range allocation.Results {
		if result.Driver != v1alpha1.DRADriverName {
			continue
		}
		p := part{name: result.Device}
		p.request, _, _ = strings.Cut(result.Request, "/")
		if i := slices.IndexFunc(disks, func(c report.Claimable) bool { return c.ID.Short() == p.name }); i >= 0 {
			p.disk = &disks[i]
		} else if i := slices.IndexFunc(configured, func(c generic.Claimable) bool { return c.Name == p.name }); i >= 0 {
			p.configured = &configured[i]
		}
		if err := d.check(ctx, result, p); err != nil {
			return nil, fmt.Errorf("device %s: %w", p.name, err)
		}
		given, known := resolved[result.Request]
		if !known {
			if given, err = parameters.ConfigMaps(d.options.Objects.ConfigMap).Resolve(ctx, allocation.Config, claim.Namespace, result.Request); err != nil {
				return nil, err
			}
			resolved[result.Request] = given
		}
		if err := d.place(&p, given, used); err != nil {
			return nil, fmt.Errorf("request %q: %w: %w", result.Request, parameters.ErrInvalid, err)
		}
		parts = append(parts, p)
	}
	return parts, nil
}

func (d *Driver) check(ctx context.Context, result resourceapi.DeviceRequestAllocationResult, p part) error {
	switch {
	case result.Pool != d.options.NodeName:
		return fmt.Errorf("it is on node %s, and this is %s", result.Pool, d.options.NodeName)
	case p.configured != nil:
		return p.configured.Check()
	case ptr.Deref(result.AdminAccess, false):
		return errors.New("adminAccess is refused, because a disk has one holder")
	case p.disk != nil:
		return nil
	}
	view := d.core.View()
	if found, err := view.Snapshot.Lookup(p.name); err == nil && !view.Owns(found) {
		return errors.New("it is not available: no Pool selects it")
	}
	if found, err := view.Disks(ctx, p.name); err == nil && len(found) == 1 {
		return fmt.Errorf("it is not available: %s", found[0].Reason)
	}
	return errors.New("it has gone from the node")
}

// place gives a disk its path in the container. Used counts the paths that are taken.
func (d *Driver) place(p *part, given v1alpha1.DeviceParameters, used map[string]int) error {
	path := cmp.Or(given.MountPath, given.DevicePath)
	p.target, p.fsType, p.readOnly = path, given.FSType, ptr.Deref(given.ReadOnly, false)
	switch {
	case p.disk == nil && (path != "" || p.readOnly):
		return errors.New("the parameters are for disks; a configured device has its paths in the agent's configuration")
	case p.disk == nil:
		return nil
	case p.readOnly && p.fsType == "" && d.options.Unfenced:
		return errors.New("a raw disk cannot be kept read-only here, because the runtime has no cgroups; use a mountPath")
	case path == "":
		p.target = defaultDirectory + p.name
	case strings.HasSuffix(path, "/"):
		p.target += strconv.Itoa(used[path])
		used[path]++
	}
	if used[p.target]++; used[p.target] > 1 {
		return fmt.Errorf("several disks would be at %s; end the path with a slash", p.target)
	}
	return nil
}
