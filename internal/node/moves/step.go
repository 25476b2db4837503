package moves

import "berth.io/berth/internal/model"

// copies is what the ledger has of one transfer. A record that it lacks is zero.
type copies struct {
	// old and fresh have a role. volume has the name, and is old while that is Sealed, or fresh while that is being committed.
	old, fresh, volume model.Volume
	// volumeHere and freshHere say that their storage is there, and is theirs.
	volumeHere, freshHere bool
	// sent says that the digest of what was copied is known.
	sent bool
}

// step is what a transfer needs next.
type step string

const (
	// leave means that there is nothing to do, or nothing safe.
	leave   step = "leave"
	send    step = "send"
	commit  step = "commit"
	release step = "release"
	undo    step = "undo"
)

// next decides from the roles alone. It erases no copy unless the one that replaces it is there.
func (c copies) next() step {
	received := c.fresh.Role == model.Received && c.fresh.State == model.VolumeIncoming
	switch {
	case received && (c.volume.Name == "" || c.volume.Name == c.fresh.Name):
		return commit
	case c.old.Role == model.Retired:
		if c.old.State == model.VolumeRetired && c.old.Reason == "" && c.volumeHere && c.volume.Epoch > c.old.Epoch {
			return release
		}
		return leave
	case c.old.Role == model.Sealed && received && c.sent && c.freshHere && c.volumeHere:
		return commit
	case c.old.Name == "" && (c.fresh.Name == "" || c.fresh.State == model.VolumeDeleting), c.sole():
		return leave
	// To go on from a seal would keep the pods stopped while both copies are read again.
	case c.old.Role == model.Sealed, received, c.volume.Name == "", c.fresh.Epoch != c.volume.Epoch+1:
		return undo
	}
	return send
}

// sole says that the new copy may hold all that is left of the data.
func (c copies) sole() bool { return c.fresh.State == model.VolumeIncoming && !c.volumeHere }
