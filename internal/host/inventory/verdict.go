package inventory

import "fmt"

// State says whether a disk is safe to take.
type State string

// The states.
const (
	// Free is provably blank and idle.
	Free State = "Free"
	// Foreign is someone else's, or may be.
	Foreign State = "Foreign"
	// Unknown could not be examined, which never counts as blank.
	Unknown State = "Unknown"
)

// Cause classifies why a disk is not Free.
type Cause string

// The causes of Foreign.
const (
	// InUse is mounted, swapped to, stacked on or exclusively open.
	InUse Cause = "InUse"
	// Signature is a filesystem, LVM, RAID, LUKS, swap or a partition table.
	Signature Cause = "Signature"
	// UnrecognizedData is idle and has no signature, but its first or last MiB,
	// or a sample of the rest, is not zeros. Nothing else is wrong with it.
	UnrecognizedData Cause = "UnrecognizedData"
	// WriteProtected is a read-only device.
	WriteProtected Cause = "WriteProtected"
)

// The causes of Unknown.
const (
	// Faulty has a Disk.Fault, such as an identity that another disk shares.
	Faulty Cause = "Faulty"
	// ProbeFailed could not be read, or changed while it was.
	ProbeFailed Cause = "ProbeFailed"
	// ProbeHung did not answer in time.
	ProbeHung Cause = "ProbeHung"
)

// Verdict is what a probe found.
type Verdict struct {
	State State
	// Cause is empty for Free.
	Cause Cause
	// Reason is a phrase for the operator, such as "it holds an LVM physical volume".
	Reason string
}

// Takeable says whether a Pool with that setting may take the disk.
func (v Verdict) Takeable(allowUnrecognizedData bool) bool {
	return v.State == Free || allowUnrecognizedData && v.State == Foreign && v.Cause == UnrecognizedData
}

func failed(err error) Verdict {
	return Verdict{Unknown, ProbeFailed, fmt.Sprintf("it could not be probed: %v", err)}
}
