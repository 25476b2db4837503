package disks

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/ledger"
)

// The types that wipefs gives to the labels of lvm and of LUKS. That of a filesystem is its name.
const (
	lvmLabel  = "LVM2_member"
	luksLabel = "crypto_LUKS"
)

// Occasion is why a disk is examined.
type Occasion int

// The occasions.
const (
	// Found is for a disk that may have been attached again or written to.
	Found Occasion = iota
	// BeforeWrite comes before berth or a pod may write to it.
	BeforeWrite
	// AtRest comes once nobody is to write to it until the next BeforeWrite.
	AtRest
)

// Examination decides whether a disk is the one that a record is about. It does no I/O.
type Examination struct {
	Occasion Occasion
	Record   ledger.Disk
	// Volume is the one that holds the disk, if one does.
	Volume ledger.Volume
	// Twinned says that another disk has the same label, as a copy has its source's.
	Twinned bool
	// Original is the path of the root that this one was found to be a copy of. If
	// that is no longer there, it may only have moved.
	Original string
}

// labelType returns the type of the label that berth has written on the disk, or "".
func (e Examination) labelType() string {
	switch t := e.Record.Tenancy; {
	case e.Volume.Phase == ledger.Reserved, e.Volume.Role == model.Incoming, e.Volume.StandsBy(), e.Volume.Due.Format, t.Unformatted:
		return ""
	case e.Volume.Encrypted:
		return luksLabel
	default:
		return cmp.Or(e.Volume.FSType, t.FSType)
	}
}

// renewing says whether staging the disk gives its filesystem another UUID. The
// present one then proves the disk only from when it is AtRest until the next BeforeWrite.
func (e Examination) renewing() bool {
	return e.Volume.Due.Identity && e.labelType() == placement.Btrfs
}

// label returns the signature that proves the disk, or "".
func (e Examination) label() string {
	if m := e.Record.Member; m.UUID != "" && m.Standing != ledger.Emptied {
		return lvmLabel + ":" + m.UUID
	}
	return e.Record.Label
}

// Fingerprinted says whether the observation needs a fingerprint.
func (e Examination) Fingerprinted() bool {
	return e.Record.Seen.Fingerprint != "" || e.Occasion == AtRest && e.labelType() == ""
}

// Vouched says whether the disk has been attached ever since it was last proved.
func (e Examination) Vouched(now inventory.Observation) bool {
	sameSlot := e.Record.Attachment == "" || e.Record.Attachment == now.Attachment
	return sameSlot && e.Record.Seen.Attachment == now.Attachment && !e.Record.Inherited && e.Record.Doubt == ledger.Doubt{}
}

// Settled says whether a glance shows that reading the disk would tell nothing new.
func (e Examination) Settled(glance inventory.Observation) bool {
	seen := e.Record.Seen
	switch {
	case !e.Vouched(glance), e.labelType() != "" && e.Record.Label == "", e.Fingerprinted() && seen.Fingerprint == "":
		return false
	case e.Occasion != BeforeWrite && (e.label() != "" || e.Record.Content == ledger.Wiping):
		return true
	}
	// Where the kernel counts no writes, only a disk that was blank when it was taken is known.
	counted := glance.WrittenBytes != 0 || e.Occasion == BeforeWrite && e.label() == ""
	return counted && seen.WrittenBytes == glance.WrittenBytes && seen.SizeBytes == glance.SizeBytes
}

// Conclude returns the record as it is once the disk has been observed.
func (e Examination) Conclude(now inventory.Observation) ledger.Disk {
	record := e.Record
	if reason := e.doubt(now); reason != "" {
		record.Doubt = ledger.Doubt{Attachment: now.Attachment, Reason: reason}
		return record
	}
	if kind := e.labelType(); kind != "" && record.Label == "" && (e.Occasion == AtRest || !e.renewing()) {
		record.Label = now.Signature(kind)
	}
	if record.Attachment != "" {
		record.Attachment = now.Attachment
	}
	record.Seen, record.Doubt, record.Inherited = now, ledger.Doubt{}, false
	e.Record = record
	return e.Unobserved()
}

// Unobserved is Conclude for a disk that is Vouched for, and was not read.
func (e Examination) Unobserved() ledger.Disk {
	record := e.Record
	if e.Occasion == BeforeWrite {
		if record.Seen.Fingerprint = ""; e.labelType() == "" || e.renewing() {
			record.Label = ""
		}
	}
	return record
}

// doubt says why the disk may be another, or be another's by now, or returns "".
func (e Examination) doubt(now inventory.Observation) string {
	record, seen := e.Record, e.Record.Seen
	attached := seen.Attachment == now.Attachment
	unwritten := attached && now.WrittenBytes != 0 && now.WrittenBytes == seen.WrittenBytes
	switch label := e.label(); {
	case record.Inherited && e.Original != "":
		return "this root is a copy of " + e.Original + ", which may be using it"
	case record.Content == ledger.Blank && record.Owner == model.Owner{}:
		return "" // Nobody's data is on it, and it is probed before it is taken.
	case label != "" && !now.Has(label):
		return fmt.Sprintf("it lacks the label that berth gave it (%s), and has %s", label, cmp.Or(now.Signatures, "none"))
	case label != "" && e.Twinned && record.Attachment != "" && !attached:
		return "it is known only by its slot, shares its UUID with a copy on another disk, and was unplugged or rebooted since berth last saw it"
	case label != "":
		return ""
	case record.Inherited && !unwritten:
		return "this root is a copy or a backup, and the disk may have gone to another holder since that was made"
	case attached:
		return ""
	}
	return e.difference(now)
}

// difference compares a disk that has been attached again, and has no label to prove it by.
func (e Examination) difference(now inventory.Observation) string {
	seen, kind := e.Record.Seen, e.labelType()
	switch size := cmp.Or(seen.SizeBytes, e.Record.SizeBytes); {
	case kind != "" && now.Signature(kind) == "":
		return fmt.Sprintf("it lacks the %s that berth gave it", kind)
	case now.SizeBytes != size && (kind == "" || now.SizeBytes < size):
		return fmt.Sprintf("it has %s, and berth's disk had %s", units.Exact(now.SizeBytes), units.Exact(size))
	case seen.BackingFile != now.BackingFile && seen.BackingFile != durable.Stamp{} && now.BackingFile != durable.Stamp{}:
		return "another file has taken the name of its backing file"
	case kind != "", seen.Attachment == "":
		return ""
	case seen.Fingerprint != "" && seen.Fingerprint != now.Fingerprint:
		return "its data is not what its last pod left on it"
	case !e.signaturesAgree(now):
		return fmt.Sprintf("its signatures (%s) are not those that berth last saw on it (%s)", cmp.Or(now.Signatures, "none"), cmp.Or(seen.Signatures, "none"))
	case seen.HasHead && !now.HasHead && !e.erasing():
		return "its first MiB is blank, and berth last saw data there"
	}
	return ""
}

func (e Examination) erasing() bool {
	return e.Record.Content == ledger.Wiping || e.Record.Member.Standing == ledger.Emptied
}

// signaturesAgree allows for what a tenant, or a change of berth's that was cut short, may have done.
func (e Examination) signaturesAgree(now inventory.Observation) bool {
	found := strings.Fields(now.Signatures)
	switch {
	case now.Signatures == e.Record.Seen.Signatures, slices.ContainsFunc(found, e.Record.Seen.Has):
		return true
	case e.Record.Member.Standing == ledger.Joining:
		return now.Signatures == now.Signature(lvmLabel)
	case e.Volume.Due.Format:
		return now.Signatures == now.Signature(luksLabel) // luks.Virgin keeps another's from being formatted.
	}
	return e.erasing() && len(found) == 0
}
