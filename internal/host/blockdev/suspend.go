package blockdev

import (
	"context"
	"fmt"

	"berth.io/berth/internal/base/command"
	"berth.io/berth/internal/base/files"
)

// Suspend makes a device-mapper device queue its I/O. It does not freeze the filesystem, which may be frozen already.
func (h Host) Suspend(ctx context.Context, device Node) error {
	return dmsetup(ctx, device, "suspend", "--nolockfs")
}

// Resume undoes Suspend. It leaves alone a device that is not suspended, or of another kind.
func (h Host) Resume(ctx context.Context, device Node) error {
	if files.Text(h.Sys, "dev/block", device.Number.String(), "dm/suspended") != "1" {
		return nil
	}
	return dmsetup(ctx, device, "resume")
}

func dmsetup(ctx context.Context, device Node, args ...string) error {
	_, err := command.Run(ctx, "dmsetup", append(args, "--noudevsync", "--major", fmt.Sprint(device.Number.Major), "--minor", fmt.Sprint(device.Number.Minor))...)
	return err
}
