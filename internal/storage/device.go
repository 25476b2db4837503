package storage

import (
	"slices"

	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/host/inventory"
)

// OwnsDevice is View.Owns for the disk that has this number now, by any of its
// paths, even if Run has yet to notice it. When in doubt it says yes. A disk that a
// pod had by path before a Pool selected it is not the Pool's until that pod has gone.
func (c *Core) OwnsDevice(number blockdev.Number) bool {
	numbered := func(d inventory.Disk) bool { return d.Has(number) }
	view := c.View()
	i := slices.IndexFunc(view.snapshot.Disks, numbered)
	if i < 0 || c.config.Inventory.Verify(view.snapshot.Disks[i]) != nil {
		var err error
		if view.survey, err = takeSurvey(c.config.Inventory, view.pools); err != nil {
			return true
		}
		i = slices.IndexFunc(view.snapshot.Disks, numbered)
	}
	if i < 0 {
		return false
	}
	d := view.snapshot.Disks[i]
	return view.Owns(d) && (!d.Guarded || !unowned(view.state, d))
}
