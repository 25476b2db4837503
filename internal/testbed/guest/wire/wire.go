// Package wire is what the test guest's init and its host agree on. It imports
// little, so that init stays small.
package wire

import (
	"os"
	"slices"
	"strings"
)

const (
	// Marker is on the kernel command line of the test guest, and of no other machine.
	Marker = "berth.testguest"
	// CheckoutParameter says on the kernel command line where the source tree is mounted.
	CheckoutParameter = "berth.checkout="
	// Ready is the line that init prints on the console once it takes commands.
	Ready = "guest: ready"
	// Failed starts the line that init prints if it cannot go on.
	Failed = "guest: failed"
	// Address is the guest's, on QEMU's user network.
	Address = "10.0.2.15"
	// Gateway is where the guest finds the host's loopback interface.
	Gateway = "10.0.2.2"
	// Port takes one gob-encoded Request on each connection, and answers with Events.
	Port = 7
	// SharedDir is where the guest mounts the directory that it shares with the host.
	SharedDir = "/shared"
	// StateDir is on a disk of its own.
	StateDir = "/state"
)

// The disks that every guest has. They are blank at its first boot.
const (
	// NVMeDisk has 4 KiB sectors, and goes through the kernel's own multipath.
	NVMeDisk = "/dev/disk/by-id/nvme-QEMU_NVMe_Ctrl_" + NVMeSerial
	// MultipathDisk is multipathd's device for a SCSI disk with two paths.
	MultipathDisk = "/dev/mapper/mpatha"
	// VirtioDisk has no serial.
	VirtioDisk = "/dev/vdc"

	// NVMeSerial is NVMeDisk's.
	NVMeSerial = "fixed-4kn"
	// DiskBytes is the size of each.
	DiskBytes = 8 << 30
)

// Request starts a program, which is killed if the connection closes.
type Request struct {
	Args  []string
	Env   []string
	Dir   string
	Stdin string
}

// Event is output of the program, or its end.
type Event struct {
	Stdout, Stderr []byte
	Exited         bool
	Status         int
}

// CommandLine returns the kernel's parameters, given where procfs is mounted.
func CommandLine(proc string) []string {
	line, _ := os.ReadFile(proc + "/cmdline") // Unreadable means no marker.
	return strings.Fields(string(line))
}

// InGuest reports whether this kernel is the test guest's.
func InGuest() bool { return slices.Contains(CommandLine("/proc"), Marker) }
