package restic

import (
	"bytes"
	"cmp"
	"encoding/json"
	"time"
)

// Snapshot is one line of restic snapshots --json.
type Snapshot struct {
	ID       string
	Time     time.Time
	Hostname string
	Tags     []string
	Summary  Summary
}

// Summary says how a backup went.
type Summary struct {
	SnapshotID string `json:"snapshot_id"`
	// ReadBytes is the size of its files, and AddedBytes what the repository has grown by.
	ReadBytes  int64 `json:"total_bytes_processed"`
	AddedBytes int64 `json:"data_added_packed"`
}

// Events takes the output of a backup or a restore with --json.
type Events struct {
	Progress func(doneBytes, totalBytes int64)
	Summary  Summary
	partial  []byte
}

func (e *Events) Write(p []byte) (int, error) {
	e.partial = append(e.partial, p...)
	for {
		line, rest, whole := bytes.Cut(e.partial, []byte("\n"))
		if !whole {
			return len(p), nil
		}
		var event struct {
			Summary
			Type     string `json:"message_type"`
			Total    int64  `json:"total_bytes"`
			Done     int64  `json:"bytes_done"`
			Restored int64  `json:"bytes_restored"`
		}
		if e.partial = rest; json.Unmarshal(line, &event) != nil {
			continue
		}
		if event.Type == "summary" {
			e.Summary = event.Summary
		} else if event.Type == "status" && e.Progress != nil {
			e.Progress(cmp.Or(event.Done, event.Restored), event.Total)
		}
	}
}
