package file

import (
	"cmp"
	"fmt"
	"path/filepath"
	"strconv"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/storage/ledger"
)

const (
	// smallSector is the sector size of a volume that records none.
	smallSector = 512
	// largeSector is the block size of every filesystem that berth makes, which no sector may exceed.
	largeSector = 4096
)

// sectorOf returns the sector size of a volume's loop device.
func sectorOf(v ledger.Volume) uint32 { return cmp.Or(v.SectorBytes, smallSector) }

// chooseSector returns the SectorBytes of a new volume. A loop device does direct I/O only if its
// sectors are no smaller than the drive's. But a LUKS header, and whatever a tenant has put on a raw
// volume, count in the sectors that they were made with, so a copy of those keeps its source's.
func chooseSector(v ledger.Volume, sourceBytes uint32) uint32 {
	if cmp.Or(int(sourceBytes), driveSector(v.Directory)) > smallSector {
		return largeSector
	}
	return 0
}

// driveSector returns the logical sector size of the device under a directory, or zero if its filesystem names none.
func driveSector(directory string) int {
	_, device, err := filesystemOf(directory)
	if err != nil {
		return 0
	}
	// A partition has its disk's queue.
	sysfs := fmt.Sprintf("/sys/dev/block/%d:%d", unix.Major(device), unix.Minor(device))
	if disk, err := filepath.EvalSymlinks(sysfs); err == nil && files.Text(sysfs, "partition") != "" {
		sysfs = filepath.Dir(disk)
	}
	bytes, _ := strconv.Atoi(files.Text(sysfs, "queue/logical_block_size"))
	return bytes
}
