package inventory

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"sync"
	"time"

	"berth.io/berth/internal/model"
)

const (
	// parallelProbes bounds the processes and buffers of one SideBySide.
	parallelProbes = 8
	// slowProbe is when a probe stops counting towards that bound, so that a
	// shelf of dead disks does not keep the others waiting.
	slowProbe = 2 * time.Second
)

type runningProbe struct {
	deadline time.Time
	done     chan struct{}
	verdict  Verdict // set before done closes
}

// Probe reads the disk afresh and says whether it is blank and idle. It opens it
// exclusively, for reading only, and checks that it is still the disk that d
// describes. It returns when ctx ends or the probe counts as hung.
//
// A read of a dying disk cannot be interrupted, so a probe may outlive the call.
// Until it ends, further probes of that disk start nothing and are Unknown.
func (inv *Inventory) Probe(ctx context.Context, d Disk) Verdict {
	if verdict, settled := fromSysfs(d); settled {
		return verdict
	}
	for ctx.Err() == nil {
		probe, mine := inv.startProbe(ctx, d)
		select {
		case <-probe.done:
			// An earlier caller's probe may have read the disk before this call.
			if mine {
				return probe.verdict
			}
		case <-time.After(time.Until(probe.deadline)):
			return inv.hung()
		case <-ctx.Done():
		}
	}
	return failed(ctx.Err())
}

// Glimpse returns the verdicts that sysfs and proc give on disks that no Pool selects. It opens none, and so finds none Free.
func (inv *Inventory) Glimpse(disks []Disk) map[model.DiskID]Verdict {
	verdicts, mounted := map[model.DiskID]Verdict{}, sync.OnceValue(inv.readMounts)
	for _, d := range disks {
		if verdict, settled := fromSysfs(d); settled {
			verdicts[d.ID] = verdict
		} else if reason := cmp.Or(d.Tenant, mounted().use(d)); reason != "" {
			verdicts[d.ID] = Verdict{Foreign, InUse, reason}
		} else {
			verdicts[d.ID] = Verdict{State: Unselected, Reason: "no Pool selects it, so berth has not read it"}
		}
	}
	return verdicts
}

// SideBySide calls probe for each disk and its index, a few at a time, and waits for them all.
func SideBySide(disks []Disk, probe func(int, Disk)) {
	var probing sync.WaitGroup
	slots := make(chan struct{}, parallelProbes)
	for i, d := range disks {
		slots <- struct{}{}
		probing.Go(func() {
			release := sync.OnceFunc(func() { <-slots })
			defer release()
			defer time.AfterFunc(slowProbe, release).Stop()
			probe(i, d)
		})
	}
	probing.Wait()
}

// startProbe starts a probe unless the disk has one running, and returns either.
func (inv *Inventory) startProbe(ctx context.Context, d Disk) (probe *runningProbe, started bool) {
	inv.mu.Lock()
	defer inv.mu.Unlock()
	if running := inv.probes[d.ID]; running != nil {
		return running, false
	}
	probe = &runningProbe{deadline: time.Now().Add(inv.options.ProbeTimeout), done: make(chan struct{})}
	inv.probes[d.ID] = probe
	go func() {
		ctx, cancel := context.WithDeadline(ctx, probe.deadline)
		defer cancel()
		probe.verdict = inv.options.Inspect(ctx, d)
		if !time.Now().Before(probe.deadline) {
			probe.verdict = inv.hung()
		}
		inv.mu.Lock()
		defer inv.mu.Unlock()
		delete(inv.probes, d.ID)
		close(probe.done)
	}()
	return probe, true
}

func (inv *Inventory) hung() Verdict {
	return Verdict{Unknown, ProbeHung, fmt.Sprintf("it did not answer a probe within %v", inv.options.ProbeTimeout)}
}

// fromSysfs gives the verdicts that need no look at the device.
func fromSysfs(d Disk) (Verdict, bool) {
	switch {
	case d.Fault != "":
		return Verdict{Unknown, Faulty, d.Fault}, true
	case d.Awaited != "":
		return Verdict{Unknown, Unsettled, d.Awaited}, true
	case len(d.Holders) > 0:
		return Verdict{Foreign, InUse, "it is in use by " + strings.Join(d.Holders, ", ")}, true
	case len(d.Partitions) > 0:
		return Verdict{Foreign, Signature, "it has partitions: " + strings.Join(d.Partitions, ", ")}, true
	case d.ReadOnly:
		return Verdict{Foreign, WriteProtected, "it is read-only"}, true
	}
	return Verdict{}, false
}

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
	// Unselected has not been opened, and shows no sign of use. Only Glimpse gives it.
	Unselected State = "Unselected"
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
	// Unsettled is Disk.Awaited.
	Unsettled Cause = "Unsettled"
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
