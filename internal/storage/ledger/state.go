package ledger

import (
	"cmp"
	"fmt"
	"iter"
	"maps"
	"regexp"
	"slices"
	"time"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
)

// Phase is how far a volume's life has come.
type Phase string

// The phases. Nobody has used a Reserved volume. No other is ever formatted, unless that is Due.
const (
	Reserved Phase = "Reserved"
	Ready    Phase = "Ready"
	Deleting Phase = "Deleting"
)

// ImageSuffix follows the name of a volume in that of its backing file, if it has a Directory.
const ImageSuffix = ".img"

// ValidName keeps a name fit to be a file's.
var ValidName = regexp.MustCompile(`^[a-zA-Z0-9][a-zA-Z0-9._-]{0,199}$`)

// Description is the part of a volume's record that its label repeats, and from which that record is rebuilt.
type Description struct {
	// Name is the PersistentVolume's, and the CSI handle.
	Name string `json:"name"`
	// ID tells a file volume from any other that has had its name.
	ID             string `json:"id,omitempty"`
	ClaimNamespace string `json:"claimNamespace,omitempty"`
	ClaimName      string `json:"claimName,omitempty"`
	Class          string `json:"class,omitempty"`
	Pool           string `json:"pool"`
	SizeBytes      int64  `json:"sizeBytes"`
	// SectorBytes is the sector size of a file volume, which never changes. Zero means 512.
	SectorBytes uint32 `json:"sectorBytes,omitempty"`
	// FSType is empty for a raw block volume.
	FSType    string             `json:"fsType,omitempty"`
	Encrypted bool               `json:"encrypted,omitempty"`
	Limits    placement.IOLimits `json:"limits,omitzero"`
	// Source is what it began as a copy of, which may be gone since.
	Source string `json:"source,omitempty"`
	// SnapshotAt is the Unix time in nanoseconds at which a snapshot was
	// taken. It is zero for any other volume. A snapshot is never staged.
	SnapshotAt int64 `json:"snapshotAt,omitempty"`
	// Epoch counts the times that the volume has moved.
	Epoch int64 `json:"epoch,omitempty"`
	// Role keeps a copy from being staged, and Transfer names what gave it that.
	Role     model.Role `json:"role,omitempty"`
	Transfer string     `json:"transfer,omitempty"`
	// Of is the CSI handle of a copy whose Name is not: the volume that it is to become, or once was.
	Of string `json:"of,omitempty"`
	// Rollback keeps a volume from being staged or copied while it has a To.
	Rollback Rollback `json:"rollback,omitzero"`
	// HadStandby says that another node may have made its copy the volume, so that a cluster must confirm the Epoch before this is staged.
	HadStandby bool `json:"hadStandby,omitempty"`
}

// Handle returns the name of the volume that it is a copy of, which is also that of its files.
func (d Description) Handle() string { return cmp.Or(d.Of, d.Name) }

// Volume is the record of one volume.
type Volume struct {
	Description
	Kind  placement.Kind `json:"kind"`
	Phase Phase          `json:"phase"`
	// Directory is where a file volume lives, and Disk where a whole one does,
	// or a logical one that lies on just one.
	Directory string       `json:"directory,omitempty"`
	Disk      model.DiskID `json:"disk,omitempty"`
	// Rebuilt says that the record came from a label or the mirror.
	Rebuilt bool `json:"rebuilt,omitempty"`
	// Rebinding says that its label, tags or mirror may still name its last claim.
	Rebinding bool `json:"rebinding,omitempty"`
	// GrowBytes is the size that it is growing to, or zero. That space is taken.
	GrowBytes int64 `json:"growBytes,omitempty"`
	// HeldBytes is the space that a snapshot with a sparse image takes. It is zero for one that takes its size.
	HeldBytes int64 `json:"heldBytes,omitempty"`
	Due       Due   `json:"due,omitzero"`

	// Together says that a Reserved snapshot is one of a group, and is never finished on its own.
	Together bool `json:"together,omitempty"`
	// Sending says that a transfer reads it, so a crash may have left it frozen.
	Sending bool `json:"sending,omitempty"`
	// Digest is that of what a move has sent of it, once it is Sealed.
	Digest string `json:"digest,omitempty"`
	// Kept says why a Retired copy is not erased.
	Kept string `json:"kept,omitempty"`
	// Spread is equal in the volumes that must not share a disk.
	Spread string  `json:"spread,omitempty"`
	LVM    Logical `json:"lvm,omitzero"`
}

// Due is the work inside a volume that waits for it to be staged.
type Due struct {
	// Format means that an encrypted volume has never been given its key.
	Format bool `json:"format,omitempty"`
	// Identity means that its filesystem may have its source's UUID.
	Identity bool `json:"identity,omitempty"`
	// Fill means that its filesystem may be smaller than it is.
	Fill bool `json:"fill,omitempty"`
	// Permit means that its filesystem is new, and that only root may write in it so far.
	Permit bool `json:"permit,omitempty"`
	// Repair means that its filesystem was too damaged to mount at the last try.
	Repair bool `json:"repair,omitempty"`
}

// Model returns the volume as the layers above see it.
func (v Volume) Model(node string) model.Volume {
	volume := model.Volume{
		Name: v.Name, ClaimNamespace: v.ClaimNamespace, ClaimName: v.ClaimName, Class: v.Class, Pool: v.Pool, Node: node,
		SizeBytes: v.SizeBytes, FSType: v.FSType, State: model.VolumeState(v.Phase), Disk: string(v.Disk), Rebuilt: v.Rebuilt,
		Encrypted: v.Encrypted, Limits: v.Limits, CopyOf: v.Source, UnitBytes: v.LVM.UnitBytes, FillDue: v.Due.Fill && v.SnapshotAt == 0, Rebinding: v.Rebinding,
		RollbackID: v.Rollback.ID, RollingBackTo: v.Rollback.To,
		Epoch: v.Epoch, Role: v.Role, Transfer: v.Transfer, Of: v.Of, Reason: v.Kept, HeldBytes: v.HeldBytes,
	}
	switch {
	case v.Phase != Ready:
	case v.Role == model.Retired:
		volume.State = model.VolumeRetired
	case v.Arriving():
		volume.State = model.VolumeIncoming
	case v.StandsBy():
		volume.State = model.VolumeStandby
	}
	if v.SnapshotAt != 0 {
		volume.SnapshotTime = time.Unix(0, v.SnapshotAt).UTC()
	}
	return volume
}

// Arriving says whether it is a transfer's new copy.
func (v Volume) Arriving() bool { return v.Role == model.Incoming || v.Role == model.Received }

// StandsBy says whether it is a standby, or a part of a standby's journal.
func (v Volume) StandsBy() bool { return v.Role == model.Standby || v.Role == model.Journal }

// Receiving says whether it was made blank, for another volume's bytes, and is not that volume yet.
func (v Volume) Receiving() bool { return v.Arriving() || v.StandsBy() }

// Committing says whether it is a complete copy that has taken its volume's name, and has yet to lose its role.
func (v Volume) Committing() bool { return v.Role == model.Received && v.Of == v.Name }

// Copying says whether it has yet to be copied from its Source on this node.
func (v Volume) Copying() bool { return v.Phase == Reserved && v.Source != "" && v.Role == "" }

// PromisedBytes is the space that the volume has or is about to get.
func (v Volume) PromisedBytes() int64 { return max(v.SizeBytes, v.GrowBytes) }

// Content is what a disk holds.
type Content string

// The contents.
const (
	Blank  Content = "Blank"
	Used   Content = "Used"
	Wiping Content = "Wiping"
)

// Disk is the record of a disk that has an owner, or has not been wiped
// since it had one. A blank disk that nobody owns has no record.
type Disk struct {
	ID        model.DiskID `json:"id"`
	Pool      string       `json:"pool,omitempty"`
	SizeBytes int64        `json:"sizeBytes"`
	Owner     model.Owner  `json:"owner,omitzero"`
	// PodDirectory is the kubelet's directory for the pod that holds the disk.
	PodDirectory string `json:"podDirectory,omitempty"`
	// PodsStamp is that of the directory in which the kubelet had those of the holder's pods.
	PodsStamp durable.Stamp `json:"podsStamp,omitzero"`
	// Tenancy describes the holder behind the DRA door.
	Tenancy model.Tenancy `json:"tenancy,omitzero"`
	// ReservedAt is the Unix time in nanoseconds at which the owner's door last
	// promised the disk to a holder that has not come for it yet, or zero.
	ReservedAt int64 `json:"reservedAt,omitempty"`
	// AfterUse is the Pool's at the time of the grant, for when the Pool is gone.
	AfterUse v1alpha1.AfterUse `json:"afterUse,omitempty"`
	Content  Content           `json:"content"`
	// WipedBytes is where a wipe resumes.
	WipedBytes int64 `json:"wipedBytes,omitempty"`
	// Attachment names the boot and the plugging-in, for a disk known only by its slot.
	Attachment string `json:"attachment,omitempty"`
	// SetAside says why only an operator may decide about the disk.
	SetAside string `json:"setAside,omitempty"`
	// Member is set while a volume group has the disk.
	Member Member `json:"member,omitzero"`
	// Draining says that the volume which has the whole disk is to move, to DrainTo if that is set. The disk is then Drained.
	Draining bool   `json:"draining,omitempty"`
	DrainTo  string `json:"drainTo,omitempty"`
	// Drained keeps a disk that has left its pool from joining again.
	Drained bool `json:"drained,omitempty"`
	// Unread means that berth made a filesystem on it before it had been read in
	// full, so that its free blocks may hold another's data, or drained it then.
	Unread bool `json:"unread,omitempty"`

	// Label is the TYPE:UUID of the filesystem or LUKS header that berth gave it.
	Label string `json:"label,omitempty"`
	// Seen is the disk as it was when it last proved to be this one.
	Seen inventory.Observation `json:"seen,omitzero"`
	// Doubt is set if it has failed to since.
	Doubt Doubt `json:"doubt,omitzero"`
	// Inherited means that the record comes from a copy or a backup of a root, and
	// that the disk has yet to prove that it still holds what the record says.
	Inherited bool `json:"inherited,omitempty"`
}

// Doubt is why the disk of one attachment may not be the one that was recorded.
type Doubt struct {
	Attachment string `json:"attachment"`
	Reason     string `json:"reason"`
}

// HasTenantsData says whether a tenant may have written anything on the whole disk. One that is set aside is the operator's to look at.
func (d Disk) HasTenantsData() bool {
	return d.Content != Blank && d.Owner.Group == "" && d.SetAside == ""
}

// Vouch takes the disk that shows so at a glance for the one that was recorded, whatever it holds.
func (d *Disk) Vouch(glance inventory.Observation) {
	glance.WrittenBytes = 0 // So that the next look reads it.
	d.Label, d.Seen, d.Doubt, d.Inherited = "", glance, Doubt{}, false
}

// State is the whole ledger at one moment.
type State struct {
	// Generation counts the commits.
	Generation uint64
	Volumes    Volumes
	Disks      map[model.DiskID]Disk
}

// NewState returns an empty State.
func NewState() State {
	return State{Volumes: Volumes{map[string]*Volume{}, map[string]bool{}}, Disks: map[model.DiskID]Disk{}}
}

// PutDisk stores d, or drops its record if that has nothing left to say.
func (s State) PutDisk(d Disk) {
	if d.Draining && d.Owner == (model.Owner{}) {
		d.Draining, d.DrainTo, d.Drained = false, "", true
	}
	if d.Owner == (model.Owner{}) && d.Content == Blank && d.SetAside == "" && !d.Drained && !d.Inherited {
		delete(s.Disks, d.ID)
		return
	}
	s.Disks[d.ID] = d
}

// Disinherited is why a disk is set aside whose holder went while it was Inherited.
const Disinherited = "its holder was deleted in a copy or a backup of the root, and its data may be another's; berth disk wipe erases it"

// DropVolume removes a volume's record. If it holds a disk, that is sent to be wiped, unless it may be another's by now.
func (s State) DropVolume(name string) {
	if d := s.Disks[s.Volumes.Get(name).Disk]; d.Owner.Volume == name {
		if d.Owner = (model.Owner{}); d.Inherited {
			d.SetAside = Disinherited
		} else {
			d.Content = Wiping
		}
		s.PutDisk(d)
	}
	s.Volumes.Delete(name)
}

// ReplaceVolume stores a volume's record in place of the one that has a name, which may be another.
func (s State) ReplaceVolume(name string, v Volume) {
	if d := s.Disks[v.Disk]; d.Owner.Volume == name {
		d.Owner.Volume = v.Name
		s.PutDisk(d)
	}
	s.Volumes.Delete(name)
	s.Volumes.Put(v)
}

// SortedVolumes returns the volumes by name.
func (s State) SortedVolumes() []Volume {
	return slices.SortedFunc(s.Volumes.All(), func(a, b Volume) int { return cmp.Compare(a.Name, b.Name) })
}

// ReadyVolumes returns, sorted, the names of those that match, but for snapshots and the copies that moves make or leave.
func (s State) ReadyVolumes(matches func(Volume) bool) (names []string) {
	for _, record := range s.SortedVolumes() {
		if record.Phase == Ready && record.SnapshotAt == 0 && record.Of == "" && matches(record) {
			names = append(names, record.Name)
		}
	}
	return names
}

// SortedDisks returns the disks by ID.
func (s State) SortedDisks() []Disk {
	return slices.SortedFunc(maps.Values(s.Disks), func(a, b Disk) int { return cmp.Compare(a.ID, b.ID) })
}

// Validate checks the rules that hold after every commit: a disk has one owner,
// a volume and its disk name each other, and no held disk is being wiped.
func (s State) Validate() error { return s.validate(s.Volumes.All()) }

// validate takes all volumes but these to be sound.
func (s State) validate(volumes iter.Seq[Volume]) error {
	for v := range volumes {
		switch {
		case v.Name == "" || v.SizeBytes <= 0 || v.GrowBytes != 0 && v.GrowBytes <= v.SizeBytes || !slices.Contains([]Phase{Reserved, Ready, Deleting}, v.Phase):
			return fmt.Errorf("the record of volume %q is malformed", v.Name)
		case v.Kind == placement.File && v.Directory != "":
		case v.Kind == placement.LVM && v.LVM.Group != "" && v.LVM.Name != "":
		case v.Kind != placement.Whole || s.Disks[v.Disk].Owner != model.Owner{Door: v1alpha1.DoorCSI, Volume: v.Name}:
			return fmt.Errorf("volume %q has no storage of its own", v.Name)
		}
	}
	for id, d := range s.Disks {
		switch {
		case id != d.ID || !slices.Contains([]Content{Blank, Used, Wiping}, d.Content):
			return fmt.Errorf("the record of disk %s is malformed", id)
		case d.Owner.Named() && d.Content != Used:
			return fmt.Errorf("disk %s is held by %s, yet is %s", id, d.Owner, d.Content)
		case d.Owner.Volume != "" && s.Volumes.Get(d.Owner.Volume).Disk != id:
			return fmt.Errorf("disk %s is held by %s, which is not on it", id, d.Owner)
		}
	}
	return nil
}
