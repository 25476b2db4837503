package storage

import (
	"encoding/json"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"time"

	"berth.io/berth/internal/host/diskhealth/kernellog"
	"berth.io/berth/internal/host/inventory"
)

// bookmarkPeriod is the least time between two writes of the bookmark.
const bookmarkPeriod = 10 * time.Second

// bookmark says how far the kernel's log has been read, and what the names in it meant by then.
type bookmark struct {
	Boot string `json:"boot"`
	// Next is the sequence number of the first record that has not been read.
	Next uint64 `json:"next"`
	// Disks has the diskseq of each watched disk, by its kernel name.
	Disks map[string]uint64 `json:"disks"`
}

func (c Config) bookmarkPath() string { return filepath.Join(c.stateDir(), "kernel-log.json") }

// missed returns those of the log's failures that came after the last run's bookmark, under a name
// that has meant one attachment ever since. The kernel gives no diskseq twice in a boot.
func (c *Core) missed(failures []kernellog.IOError, now *inventory.Snapshot) []kernellog.IOError {
	var last bookmark
	if text, err := os.ReadFile(c.config.bookmarkPath()); err != nil || json.Unmarshal(text, &last) != nil || c.config.boot == "" || last.Boot != c.config.boot {
		return nil
	}
	return slices.DeleteFunc(failures, func(f kernellog.IOError) bool {
		return f.Sequence < last.Next || !slices.ContainsFunc(now.Disks, func(d inventory.Disk) bool {
			return d.Name == f.Device && d.Seq != 0 && d.Seq == last.Disks[d.Name]
		})
	})
}

// bookkeeper writes the bookmark when the next run would be misled by the last one.
type bookkeeper struct {
	*Core
	disks map[string]uint64
	// outdated says that failures have been counted since the last write.
	outdated bool
	looked   time.Time
}

// save takes a snapshot from before the log was read up to next.
func (b *bookkeeper) save(before *inventory.Snapshot, next uint64) {
	b.looked = time.Now()
	disks := map[string]uint64{}
	for _, watched := range b.View().watched() {
		if d, err := before.Find(watched.ID); err == nil {
			disks[d.Name] = d.Seq
		}
	}
	if !b.outdated && maps.Equal(disks, b.disks) {
		return
	}
	// A root that is full or failing is reported elsewhere, and this is tried again.
	if saveJSON(b.config.bookmarkPath(), bookmark{b.config.boot, next, disks}) == nil {
		b.disks, b.outdated = disks, false
	}
}
