package ledger

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"slices"

	"berth.io/berth/internal/durable"
	"berth.io/berth/internal/placement"
)

// Owners is the part of a ledger that concerns whole disks, which cannot
// describe themselves.
type Owners struct {
	Version    int      `json:"version"`
	Generation uint64   `json:"generation"`
	Disks      []Disk   `json:"disks"`
	Volumes    []Volume `json:"volumes"`
}

// Mirror keeps Owners somewhere that outlives the ledger.
type Mirror interface {
	// Load returns what was last saved, or fs.ErrNotExist if nothing ever was.
	Load(ctx context.Context) (Owners, error)
	// Save is durable when it returns.
	Save(ctx context.Context, owners Owners) error
}

// Owners leaves out the progress of wipes, which changes too often to mirror.
func (s State) Owners() Owners {
	o := Owners{Version: Version, Generation: s.Generation, Disks: s.SortedDisks()}
	for i := range o.Disks {
		o.Disks[i].WipedBytes = 0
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
	text, err := os.ReadFile(string(m))
	if err != nil {
		return owners, err
	}
	return ParseOwners(string(m), text)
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
	text, err := json.MarshalIndent(owners, "", "  ")
	if err != nil {
		return err
	}
	return durable.WriteFile(string(m), append(text, '\n'), 0o600)
}
