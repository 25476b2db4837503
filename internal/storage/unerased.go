package storage

import (
	"errors"

	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/pool/file"
)

// Unerasable says what would become of a volume's data if it were deleted now,
// where that is not erasure. Otherwise it returns "".
func (c *Core) Unerasable(name string) string {
	state := c.ledger.State()
	v, exists := state.Volumes[name]
	if !exists {
		return ""
	}
	switch _, err := c.backends.of(v).Locate(v); {
	case errors.Is(err, file.ErrForeign):
		return "its file may be another root's, and is left as it is"
	case v.Kind == placement.File || !errors.Is(err, model.ErrMissing):
		return ""
	case c.ledger.State().Disks[v.Disk].Inherited:
		return "its disk may be another's by now, and is left as it is; see berth disks"
	}
	return "its disk is missing or set aside, and is erased only once it is back; see berth disks"
}
