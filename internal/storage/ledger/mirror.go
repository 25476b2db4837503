package ledger

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"slices"

	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model/placement"
)

// Owners is the part of a ledger that concerns whole disks, which cannot
// describe themselves.
type Owners struct {
	Version    int      `json:"version"`
	Generation uint64   `json:"generation"`
	Disks      []Disk   `json:"disks"`
	Volumes    []Volume `json:"volumes"`
	// Restored says that they were loaded from a copy of the file that they were
	// saved in, and so may be older than what was saved last.
	Restored bool `json:"-"`
}

// stampedOwners is a FileMirror's content.
type stampedOwners struct {
	Owners
	Stamp durable.Stamp `json:"stamp,omitzero"`
}

// Mirror keeps Owners somewhere that outlives the ledger.
type Mirror interface {
	// Load returns what was last saved, or fs.ErrNotExist if nothing ever was.
	Load(ctx context.Context) (Owners, error)
	// Save is durable when it returns.
	Save(ctx context.Context, owners Owners) error
}

// Owners leaves out the progress of wipes and reads, and what was last seen of
// each disk, which change too often to mirror.
func (s State) Owners() Owners {
	o := Owners{Version: Version, Generation: s.Generation, Disks: s.SortedDisks()}
	for i := range o.Disks {
		d := &o.Disks[i]
		d.WipedBytes, d.Member.ReadBytes, d.Seen, d.Doubt = 0, 0, inventory.Observation{}, Doubt{}
	}
	o.Volumes = slices.DeleteFunc(s.SortedVolumes(), func(v Volume) bool { return v.Kind != placement.Whole })
	return o
}

// Same says whether both hold the same records, whatever their generations.
func (o Owners) Same(other Owners) bool {
	return slices.Equal(o.Disks, other.Disks) && slices.Equal(o.Volumes, other.Volumes)
}

// FileMirror is a Mirror in the JSON file at that path.
type FileMirror string

// Load implements Mirror.
func (m FileMirror) Load(context.Context) (owners Owners, err error) {
	f, err := os.Open(string(m))
	if err != nil {
		return owners, err
	}
	defer f.Close()
	text, err := io.ReadAll(f)
	if err != nil {
		return owners, err
	}
	if owners, err = ParseOwners(string(m), text); err != nil {
		return owners, err
	}
	var stored stampedOwners
	if err := json.Unmarshal(text, &stored); err != nil {
		return Owners{}, fmt.Errorf("%s is %w: %w", m, ErrCorrupt, err)
	}
	// By descriptor, since a running agent may have replaced the file by now.
	stamp, err := durable.StampOfFile(f)
	owners.Restored = stored.Stamp != durable.Stamp{} && stored.Stamp != stamp
	return owners, err
}

// ParseOwners reads Owners from JSON. Its errors name the source.
func ParseOwners(source string, text []byte) (owners Owners, _ error) {
	switch err := json.Unmarshal(text, &owners); {
	case owners.Version > Version:
		return Owners{}, fmt.Errorf("%s was %w", source, ErrNewer)
	case err != nil:
		return Owners{}, fmt.Errorf("%s is %w: %w", source, ErrCorrupt, err)
	case owners.Version < 1:
		return Owners{}, fmt.Errorf("%s is %w: it has no version", source, ErrCorrupt)
	}
	return owners, nil
}

// Save implements Mirror.
func (m FileMirror) Save(_ context.Context, owners Owners) error {
	return durable.WriteStamped(string(m), 0o600, func(stamp durable.Stamp) ([]byte, error) {
		text, err := json.MarshalIndent(stampedOwners{owners, stamp}, "", "  ")
		return append(text, '\n'), err
	})
}
