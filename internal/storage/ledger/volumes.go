package ledger

import (
	"iter"
	"maps"
	"slices"
)

// Volumes holds the records of volumes by name. Its copies share them, as those of a map do.
// Cloning it copies no record, and it notes what is changed, so a commit costs what it touches.
type Volumes struct {
	records map[string]*Volume
	changed map[string]bool
}

// Clone returns Volumes that can be changed without changing these.
func (t Volumes) Clone() Volumes { return Volumes{maps.Clone(t.records), map[string]bool{}} }

// Lookup returns a volume's record, if it has one.
func (t Volumes) Lookup(name string) (Volume, bool) {
	if v := t.records[name]; v != nil {
		return *v, true
	}
	return Volume{}, false
}

// Get returns a volume's record, or the zero Volume.
func (t Volumes) Get(name string) Volume {
	v, _ := t.Lookup(name)
	return v
}

// All yields the records in no order. They may be changed meanwhile.
func (t Volumes) All() iter.Seq[Volume] {
	return func(yield func(Volume) bool) {
		for _, v := range t.records {
			if !yield(*v) {
				return
			}
		}
	}
}

// Names returns the volumes' names, sorted.
func (t Volumes) Names() []string { return slices.Sorted(maps.Keys(t.records)) }

// Put stores a record.
func (t Volumes) Put(v Volume) {
	if t.Get(v.Name) != v {
		t.records[v.Name], t.changed[v.Name] = &v, true
	}
}

// Delete removes a record, if it is there.
func (t Volumes) Delete(name string) {
	if t.records[name] != nil {
		delete(t.records, name)
		t.changed[name] = true
	}
}

// only returns those of the named records that exist.
func (t Volumes) only(names map[string]bool) map[string]Volume {
	records := map[string]Volume{}
	for name := range names {
		if v, exists := t.Lookup(name); exists {
			records[name] = v
		}
	}
	return records
}
