package inventory

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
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
	counters, err := parseCounters(string(text))
	if err != nil {
		return Counters{}, fmt.Errorf("%s: %w", path, err)
	}
	return counters, nil
}

func parseCounters(text string) (Counters, error) {
	var v [10]uint64
	fields := strings.Fields(text)
	if len(fields) < len(v) {
		return Counters{}, fmt.Errorf("%d fields, want at least %d", len(fields), len(v))
	}
	for i := range v {
		var err error
		if v[i], err = strconv.ParseUint(fields[i], 10, 64); err != nil {
			return Counters{}, fmt.Errorf("field %d: %w", i+1, err)
		}
	}
	return Counters{
		Reads: v[0], ReadBytes: v[2] * sysfsSector, ReadTime: time.Duration(v[3]) * time.Millisecond,
		Writes: v[4], WrittenBytes: v[6] * sysfsSector, WriteTime: time.Duration(v[7]) * time.Millisecond,
		InFlight: v[8], BusyTime: time.Duration(v[9]) * time.Millisecond,
	}, nil
}
