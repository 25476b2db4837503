// Package smart asks a drive about its health. It is the one entry point to
// smartctl, and never wakes a drive, starts a self-test or changes a setting.
package smart

import (
	"context"
	"errors"
	"fmt"

	"berth.io/berth/internal/base/command"
)

// ErrAsleep means that the drive was left alone, because it is or may be asleep.
var ErrAsleep = errors.New("it is asleep, or cannot say whether it is")

// Protocol is how to talk to a drive, in smartctl's words.
type Protocol string

// The protocols. Naming one matters: the commands by which smartctl finds it can spin a disk up.
const (
	ATA  Protocol = "sat"
	SCSI Protocol = "scsi"
	NVMe Protocol = "nvme"
	// USB leaves it to smartctl, which knows a bridge by its ID in sysfs.
	USB Protocol = "auto"
)

// Drive is a device to ask.
type Drive struct {
	Path     string
	Protocol Protocol
	// Spins keeps a drive from being asked if it cannot say whether it sleeps.
	Spins bool
}

// The bits of smartctl's exit status that matter here. The others are about the
// past, or about a command that some healthy drives lack.
const (
	exitUsage      = 1 << 0
	exitUnopened   = 1 << 1
	exitFailing    = 1 << 3
	exitPrefailure = 1 << 4

	// smartctl stops at a usage error, so it never sets another bit beside that one.
	exitAsleep      = 3
	exitMaybeAsleep = 5
)

// Read asks a drive, and fails with ErrAsleep among other errors.
func Read(ctx context.Context, d Drive) (Report, error) {
	power := fmt.Sprint("--nocheck=standby,", exitAsleep)
	if d.Spins {
		power += fmt.Sprint(",", exitMaybeAsleep)
	}
	args := []string{"--json=c", power, "--device=" + string(d.Protocol), "--health", "--attributes"}
	if d.Protocol == SCSI {
		args = append(args, "--log=error") // It holds the counts of uncorrected errors.
	}
	out, err := command.Run(ctx, "smartctl", append(args, "--", d.Path)...)
	status := 0
	if err != nil {
		if status = command.ExitStatus(err); status < 0 {
			return Report{}, err
		}
	}
	return parse(out, status)
}
