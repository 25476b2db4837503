package inventory

import (
	"fmt"
	"os"
	"path/filepath"
	"time"
)

// Counters is a disk's I/O since the kernel created its device.
type Counters struct {
	Reads, Writes           uint64
	ReadBytes, WrittenBytes uint64
	// ReadTime and WriteTime sum the time that each request took.
	ReadTime, WriteTime time.Duration
	// BusyTime is how long any request was in flight.
	BusyTime time.Duration
	// InFlight is a gauge.
	InFlight uint64
}

// Counters reads the I/O counters of the disk's Node from sysfs.
func (inv *Inventory) Counters(d Disk) (Counters, error) {
	path := filepath.Join(inv.host.Sys, "class/block", d.Name, "stat")
	text, err := os.ReadFile(path)
	if err != nil {
		return Counters{}, err
	}
	var c Counters
	var merged, readSectors, writtenSectors uint64
	if _, err := fmt.Sscan(string(text), &c.Reads, &merged, &readSectors, &c.ReadTime, &c.Writes, &merged, &writtenSectors, &c.WriteTime, &c.InFlight, &c.BusyTime); err != nil {
		return Counters{}, fmt.Errorf("%s: %w", path, err)
	}
	c.ReadBytes, c.WrittenBytes = readSectors*sysfsSector, writtenSectors*sysfsSector
	c.ReadTime, c.WriteTime, c.BusyTime = c.ReadTime*time.Millisecond, c.WriteTime*time.Millisecond, c.BusyTime*time.Millisecond
	return c, nil
}
