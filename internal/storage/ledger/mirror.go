package ledger

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"

	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/host/inventory"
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
	o := Owners{Version: Version, Generation: s.Generation, Disks: s.SortedDisks(), Volumes: []Volume{}}
	for i := range o.Disks {
		d := &o.Disks[i]
		d.WipedBytes, d.Member.ReadBytes, d.Seen, d.Doubt = 0, 0, inventory.Observation{}, Doubt{}
		if d.Owner.Volume != "" {
			o.Volumes = append(o.Volumes, s.Volumes.Get(d.Owner.Volume))
		}
	}
	slices.SortFunc(o.Volumes, func(a, b Volume) int { return cmp.Compare(a.Name, b.Name) })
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
	var stored stampedOwners
	if err := Decode(string(m), text, &stored, &stored.Version, nil); err != nil {
		return owners, err
	}
	owners = stored.Owners
	// By descriptor, since a running agent may have replaced the file by now.
	stamp, err := durable.StampOfFile(f)
	owners.Restored = stored.Stamp != durable.Stamp{} && stored.Stamp != stamp
	return owners, err
}

// ParseOwners reads Owners from JSON. Its errors name the source.
func ParseOwners(source string, text []byte) (owners Owners, _ error) {
	if err := Decode(source, text, &owners, &owners.Version, nil); err != nil {
		return Owners{}, err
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

// SaveMirror brings the mirror up to date. It comes before any use or wipe of a whole disk.
func (l *Ledger) SaveMirror(ctx context.Context) error {
	l.mirroring.Lock()
	defer l.mirroring.Unlock()
	owners := l.State().Owners()
	if l.mirrored.Version != 0 && owners.Same(l.mirrored) {
		return nil
	}
	l.mirrored = Owners{} // A save that fails may still take effect.
	if err := l.mirror.Save(ctx, owners); err != nil {
		return fmt.Errorf("mirror the owners of whole disks: %w", err)
	}
	l.mirrored = owners
	return nil
}

// LoadMirror reads the mirror, once a save that is under way has ended.
func (l *Ledger) LoadMirror(ctx context.Context) (Owners, error) {
	l.mirroring.Lock()
	defer l.mirroring.Unlock()
	return l.mirror.Load(ctx)
}

// DistrustMirror has the mirror saved again if the file that it keeps has been lost, damaged or replaced.
func (l *Ledger) DistrustMirror(ctx context.Context, file FileMirror) {
	l.mirroring.Lock()
	defer l.mirroring.Unlock()
	if owners, err := file.Load(ctx); owners.Restored || errors.Is(err, ErrCorrupt) || errors.Is(err, fs.ErrNotExist) {
		l.mirrored = Owners{}
	}
}
