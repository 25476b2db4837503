package disks

import (
	"context"
	"log/slog"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"

	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/poolspec"
	"berth.io/berth/internal/storage/guards"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/podstate"
	"berth.io/berth/internal/storage/rootdir"
)

// Host is what stays the same for as long as a node runs.
type Host struct {
	Root   rootdir.Root
	NodeID string
	// Boot is empty if it is unknown, and every boot then counts as this one.
	Boot string
	// Clustered says that other nodes may reach the same disks, so Pools take only those that Arbitrate has cleared.
	Clustered bool
	Inventory *inventory.Inventory
	Kubelet   podstate.Kubelet
	Guards    *guards.Keeper
	Log       *slog.Logger
}

// Groups is the pool that makes volume groups, which answers for their disks.
type Groups interface {
	// ToRead says whether a disk's free extents have yet to be read, and Read reads on until end.
	ToRead(v *View, record ledger.Disk) bool
	Read(ctx context.Context, record ledger.Disk, end time.Time) error
	// Describe says what a disk does in its group.
	Describe(v *View, record ledger.Disk) (model.DiskState, string)
}

// View is a node's disks and ledger at one moment. Nothing in it writes.
type View struct {
	Host
	Survey
	State    ledger.State
	Verdicts map[model.DiskID]inventory.Verdict
	// Obstacles says why work on a disk is waiting.
	Obstacles map[model.DiskID]error
	Sharing   Sharing
	Closed    Closed
	Groups    Groups
	// Preview says that it shows what Pools would do, so reads and joins are taken to succeed.
	Preview bool

	allocated sets.Set[string]
	// manager is nil if the root is only being looked at.
	manager *Manager
}

// Finder returns one that goes by the view's records, and changes none.
func (v *View) Finder() Finder {
	return Finder{inventory: v.Inventory, snapshot: func() *inventory.Snapshot { return v.Snapshot }}
}

// Owns says whether a Pool selects the disk or the ledger has a claim on it, so
// that it must not be offered in any other way.
func (v *View) Owns(d inventory.Disk) bool {
	return !Unowned(v.State, d) || v.PoolOf(d.ID) != nil || v.Sharing.Borrowable[d.ID] != ""
}

// Spare says whether the disk is the Pool's to give, now or after its wipe.
func (v *View) Spare(pool string, d inventory.Disk) bool {
	if p := v.PoolOf(d.ID); p == nil || p.Name != pool || v.isAllocated(d.ID) {
		return false
	}
	record, recorded := v.State.Disks[d.ID]
	if !recorded {
		return v.Takeable(d)
	}
	_, err := Identify(v.Snapshot, record)
	return err == nil && d.Fault == "" && record.Pool == pool && record.Owner == model.Owner{} && record.SetAside == "" && !record.Drained
}

// Takeable says whether the disk's Pool may take it, going by the last probe.
func (v *View) Takeable(d inventory.Disk) bool { return v.eligible(d) && v.Cleared(d.ID) }

// eligible is Takeable, but for what other nodes want of the disk.
func (v *View) eligible(d inventory.Disk) bool { return v.seemsBlank(d) && v.whyNotBlank(d) == "" }

// seemsBlank is eligible, but for what a full read has found or has yet to.
func (v *View) seemsBlank(d inventory.Disk) bool {
	p := v.PoolOf(d.ID)
	return p != nil && d.Fault == "" && Unowned(v.State, d) && v.mayBe(d) == "" &&
		v.Verdicts[d.ID].Takeable(p.Spec.Disks.AllowUnrecognizedData)
}

// mayBe returns a recorded disk that is away and could be d: moved to its slot, or
// with its data and a new ID.
func (v *View) mayBe(d inventory.Disk) model.DiskID {
	bySlot, written := d.Identity == inventory.BySlot, v.Verdicts[d.ID].Cause == inventory.UnrecognizedData
	if !bySlot && !written {
		return ""
	}
	for _, record := range v.State.SortedDisks() {
		moved, renamed := bySlot && record.Attachment != "", written && record.Content == ledger.Used
		if record.Drained || record.SizeBytes != d.SizeBytes || !moved && !renamed {
			continue
		}
		if _, err := Identify(v.Snapshot, record); err != nil {
			return record.ID
		}
	}
	return ""
}

// Cleared says whether it is certain that no other node selects the disk.
func (v *View) Cleared(id model.DiskID) bool {
	return v.Sharing.Contested[id] == "" && (!v.Clustered || v.Sharing.Cleared.Has(id))
}

func (v *View) isAllocated(id model.DiskID) bool {
	return len(v.allocated) > 0 && v.allocated.Has(id.Short())
}

// Unallocated is the view of the DRA door, from which no allocation keeps a disk.
func (v *View) Unallocated() *View {
	own := *v
	own.allocated = nil
	return &own
}

// Record returns a spare or recorded disk's record, which is new if it has none.
func (v *View) Record(id model.DiskID) ledger.Disk {
	if record, recorded := v.State.Disks[id]; recorded {
		return record
	}
	d, _ := v.Snapshot.Find(id)
	record := ledger.Disk{ID: id, SizeBytes: d.SizeBytes, Content: ledger.Blank, Attachment: Attachment(d), Seen: v.Inventory.Glance(d)}
	if p := v.PoolOf(id); p != nil {
		record.Pool, record.AfterUse = p.Name, poolspec.AfterUse(p)
	}
	return record
}
