package ledger

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"berth.io/berth/internal/model/placement"
)

// Logical says which logical volume holds a volume. Where its extents lie is lvm's to say.
type Logical struct {
	Group string `json:"group"`
	// Name is never used twice.
	Name string `json:"name"`
	Thin bool   `json:"thin,omitempty"`
	// Stripes and Span are its Pool's when it was made.
	Stripes int  `json:"stripes,omitempty"`
	Span    bool `json:"span,omitempty"`
	// UnitBytes is what its size is a multiple of.
	UnitBytes int64 `json:"unitBytes"`
	// Forgotten means that an operator has given it up with its disk.
	Forgotten bool `json:"forgotten,omitempty"`
	// Promise is the space that its making or its latest growth was given.
	Promise Promise `json:"promise,omitempty"`
}

// Promise is space on disks, as words of the form BYTES@DISK.
type Promise string

// NewPromise returns a promise of those parts.
func NewPromise(parts []placement.Part) Promise {
	words := make([]string, len(parts))
	for i, part := range parts {
		words[i] = fmt.Sprintf("%d@%s", part.Bytes, part.Disk)
	}
	return Promise(strings.Join(words, " "))
}

// Parts undoes NewPromise.
func (p Promise) Parts() (parts []placement.Part) {
	for word := range strings.FieldsSeq(string(p)) {
		size, disk, _ := strings.Cut(word, "@")
		if bytes, err := strconv.ParseInt(size, 10, 64); err == nil {
			parts = append(parts, placement.Part{Disk: disk, Bytes: bytes})
		}
	}
	return parts
}

// Standing is how far a disk's time in a volume group has come.
type Standing string

// The standings. Only a Joined disk takes new volumes.
const (
	Joining  Standing = "Joining"
	Joined   Standing = "Joined"
	Draining Standing = "Draining"
	// Emptied has been seen to hold no extent, and is about to leave.
	Emptied Standing = "Emptied"
)

// Member is a disk's place in a volume group.
type Member struct {
	Standing Standing `json:"standing"`
	// UUID is the physical volume's, once it has Joined.
	UUID string `json:"uuid,omitempty"`
	// Borrowed means that the group is not berth's to extend, drain or remove.
	Borrowed bool `json:"borrowed,omitempty"`
	// NeedsZeroing means that its free extents may hold anything, so each is zeroed
	// before a volume gets it.
	NeedsZeroing bool `json:"soiled,omitempty"`
	// ReadBytes is how far its free extents have been read and found to be zeros,
	// and DataAt is where they were not.
	ReadBytes int64 `json:"readBytes,omitempty"`
	DataAt    int64 `json:"dataAt,omitempty"`
	// Moving names the logical volume that a drain is taking off it.
	Moving string `json:"moving,omitempty"`
	// DrainBytes is how much was on it when its drain began.
	DrainBytes int64 `json:"drainBytes,omitempty"`
}

// Leaving says whether a drain has the disk.
func (m Member) Leaving() bool { return m.Standing == Draining || m.Standing == Emptied }

// Members returns the disks of a volume group, by ID.
func (s State) Members(group string) []Disk {
	return slices.DeleteFunc(s.SortedDisks(), func(d Disk) bool { return d.Owner.Group != group })
}

// Groups returns the names of the volume groups that have a disk, sorted.
func (s State) Groups() (names []string) {
	for _, d := range s.Disks {
		if d.Owner.Group != "" {
			names = append(names, d.Owner.Group)
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}
