package dra

import (
	"context"
	"errors"

	"k8s.io/apimachinery/pkg/types"
	cdi "tags.cncf.io/container-device-interface/specs-go"

	"berth.io/berth/internal/driver/device/generic"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/host/kubeletdir/prepared"
	"berth.io/berth/internal/storage/guards"
	"berth.io/berth/internal/storage/report"
)

// guardedNumber returns the number that a specification may give a disk: the one
// that it gives already, or a new one once that is guarded, or else none.
func (d *Driver) guardedNumber(disk report.Claimable, spec cdi.Spec) blockdev.Number {
	for _, device := range spec.Devices {
		for _, node := range device.ContainerEdits.DeviceNodes {
			if node.HostPath == disk.Link && node.Major == int64(disk.Number.Major) && node.Minor == int64(disk.Number.Minor) {
				return disk.Number
			}
		}
	}
	number, err := d.core.Disks.Links.GuardedNumber(disk.ID)
	if err != nil {
		d.log.Warn("a claim's disk cannot be given to its containers", "disk", disk.ID, "error", err)
	}
	return number
}

// guardConfigured keeps the numbers of the block devices among a claim's configured devices.
func (d *Driver) guardConfigured(ctx context.Context, claim types.UID, parts []part) error {
	for _, p := range parts {
		if p.configured == nil {
			continue
		}
		if numbers := generic.Numbers(p.configured.Files); len(numbers) > 0 {
			if err := d.core.Paths.Guard(ctx, guards.ClaimDevices(claim), numbers, p.configured.Check); err != nil {
				return err
			}
		}
	}
	return nil
}

// AdoptConfigured guards the configured devices of the claims that were prepared
// before this berth started. Call it before a Pool can take a disk.
func (d *Driver) AdoptConfigured() error {
	claims, err := prepared.Read(d.options.CDIDir)
	for claim, given := range claims {
		var files []generic.File
		for _, path := range given.Nodes {
			files = append(files, generic.File{HostPath: path})
		}
		for _, path := range given.Mounts {
			files = append(files, generic.File{HostPath: path, Mount: true})
		}
		err = errors.Join(err, d.core.Paths.Adopt(guards.ClaimDevices(claim), "", generic.Numbers(files)))
	}
	return err
}
