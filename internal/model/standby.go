package model

import (
	"fmt"
	"time"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model/placement"
)

// StandbyName is what a node calls a standby until it is promoted.
func StandbyName(id string) string { return "standby-" + id }

// JournalName is what a node calls one part of a standby's journal. The first is number 0.
func JournalName(id string, part int) string { return fmt.Sprintf("journal-%s-%d", id, part) }

// StandbyDemand returns what the copy that a target describes needs.
func StandbyDemand(id string, to v1alpha1.TransferTarget) placement.Demand {
	return placement.Demand{
		Name: StandbyName(id), ClaimNamespace: to.ClaimNamespace, ClaimName: to.ClaimName, Class: to.Class, Pool: to.Pool, Bytes: to.SourceBytes,
		FSType: to.FSType, Encrypted: to.Encrypted, Limits: to.Limits, Spread: to.Spread,
		Incoming: placement.Incoming{Transfer: id, Of: to.Volume, Epoch: to.Epoch, CopyOf: to.CopyOf, Role: string(Standby)},
	}
}

// JournalDemand returns what one part of the journal of a standby needs, in a pool.
func JournalDemand(standby placement.Demand, pool string, part int) placement.Demand {
	id := standby.Incoming.Transfer
	name := JournalName(id, part)
	return placement.Demand{
		Name: name, ClaimNamespace: standby.ClaimNamespace, ClaimName: standby.ClaimName, Pool: pool, Bytes: placement.JournalBytes(standby.Bytes),
		Incoming: placement.Incoming{Transfer: id, Of: name, Role: string(Journal)},
	}
}

// StandbyTarget describes the standby of a Volume, in a pool.
func StandbyTarget(v *v1alpha1.Volume, pool string) v1alpha1.TransferTarget {
	found := VolumeOf(v)
	return v1alpha1.TransferTarget{
		Volume: v.Name, SourceBytes: found.SizeBytes, Epoch: found.Epoch, Pool: pool, FSType: found.FSType, Encrypted: found.Encrypted, Limits: found.Limits,
		CopyOf: found.CopyOf, Spread: v.Spec.Spread, ClaimNamespace: found.ClaimNamespace, ClaimName: found.ClaimName, Class: found.Class,
	}
}

// StandbyState is a volume's standby, as a cluster's listing shows it.
type StandbyState struct {
	// Node is empty while it has no place.
	Node            string `json:"node,omitempty"`
	IntervalSeconds int64  `json:"intervalSeconds,omitempty"`
	// Moment is when the volume was as the standby is. It is zero until the first refresh has ended.
	Moment time.Time `json:"moment,omitzero"`
	// Reason says what is wrong with it.
	Reason string `json:"reason,omitempty"`
}
