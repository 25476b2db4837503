package storage

import (
	"errors"
	"os"
	"path/filepath"
	"slices"

	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/ledger"
)

// adoptGuards guards the numbers that pods have without one, as after an upgrade,
// and sweeps up. It comes before anything attaches a loop device, which could take such a number.
func (c *Core) adoptGuards() {
	guards, err := c.config.guards()
	if err == nil {
		view := c.View()
		err = c.addGuards(slices.Concat(view.volumeUses(true), view.diskUses(guards)), guards)
	}
	if err = errors.Join(err, c.sweepGuards(guards)); err != nil {
		c.config.Log.Error("cannot guard the device numbers that pods have", "error", err)
	}
}

// tendGuards sweeps up, and replaces a raw volume's guard that someone has detached. A disk's is replaced by link.
func (c *Core) tendGuards() {
	guards, err := c.config.guards()
	if err == nil {
		err = errors.Join(c.addGuards(c.View().volumeUses(false), guards), c.sweepGuards(guards))
	}
	if c.guardFailures.Fresh(err) {
		c.config.Log.Error("cannot guard the device numbers that pods have", "error", err)
	}
}

func (c *Core) addGuards(uses []use, guards []blockdev.Guard) (err error) {
	host := c.config.Inventory.Host()
	// The vacant ones come first, or another's guard could be given their number.
	vacant := slices.DeleteFunc(slices.Clone(uses), func(u use) bool { return u.guarded(guards) || !host.Vacant(u.number) })
	for _, u := range append(vacant, uses...) {
		if u.guarded(guards) || host.Name(u.number) == "" {
			continue
		}
		if u.volume == "" {
			err = errors.Join(err, c.guard(u.holder, u.number, nil))
		} else if unlock, busy := c.volumeLocks.Try(u.volume); busy == nil {
			// It may have been unstaged since it was seen.
			if u.byTable || slices.Contains(c.config.published()[u.volume], u.number) {
				err = errors.Join(err, c.guard(u.holder, u.number, nil))
			}
			unlock()
		}
	}
	return err
}

// sweepGuards removes those of the guards whose holders' use has provably ended.
func (c *Core) sweepGuards(guards []blockdev.Guard) (err error) {
	if len(guards) == 0 {
		return nil
	}
	pods, podsKnown := c.config.podHolders()
	published := c.config.published()
	for _, g := range guards {
		switch h := Holder(g.Holder); {
		case h.is(rawVolume):
			err = errors.Join(err, c.sweepVolume(g, published))
		case h.is(podDisks, podDevices) && podsKnown && !pods[h]:
			err = errors.Join(err, c.unguard(h, blockdev.Number{}))
		case h.is(podDisks, claimDisks):
			err = errors.Join(err, c.sweepDisks(h))
		}
	}
	return err
}

// podHolders returns the holders of every pod that has a directory, if the kubelet's can be read.
func (c Config) podHolders() (holders map[Holder]bool, known bool) {
	if c.KubeletDir == "" {
		return nil, false
	}
	entries, err := os.ReadDir(filepath.Join(c.KubeletDir, "pods"))
	holders = map[Holder]bool{}
	for _, entry := range entries {
		holders[holder(podDisks, entry.Name())], holders[holder(podDevices, entry.Name())] = true, true
	}
	return holders, err == nil
}

// sweepDisks takes a holder that the ledger does not know for one that may still run.
func (c *Core) sweepDisks(h Holder) error {
	c.linking.Lock()
	defer c.linking.Unlock()
	records := slices.DeleteFunc(c.ledger.State().SortedDisks(), func(d ledger.Disk) bool { return d.Owner.UID == "" || diskHolder(d.Owner) != h })
	if len(records) == 0 || slices.ContainsFunc(records, c.config.givenRaw) {
		return nil
	}
	return c.unguard(h, blockdev.Number{})
}

// sweepVolume is for a raw volume that a kubelet has unpublished and not unstaged.
func (c *Core) sweepVolume(g blockdev.Guard, published map[string][]blockdev.Number) error {
	h := Holder(g.Holder)
	for name := range published {
		if holder(rawVolume, name) == h {
			return nil
		}
	}
	// Only the kubelet's own agent is sure to see the mounts that publish it.
	if _, known := c.config.podHolders(); !known {
		return nil
	}
	var v ledger.Volume
	for name, record := range c.ledger.State().Volumes {
		if holder(rawVolume, name) == h {
			v = record
		}
	}
	unlock, busy := c.volumeLocks.Try(v.Name)
	if busy != nil {
		return nil
	}
	defer unlock()
	device := blockdev.Node{Path: c.config.Inventory.Host().Name(g.Number), Number: g.Number}
	if now, err := deviceOf(c.backends.of(v), v); v.Name != "" && err == nil && now.Number == g.Number {
		device = now
	}
	if len(c.config.published()[v.Name]) > 0 || c.config.inPod(v.Name) || inUseAt(device) {
		return nil
	}
	if _, err := c.backends.of(v).Device(v); v.Kind == placement.File && err == nil {
		// Its last pod may have detached it, and it must stay for the next while it is staged.
		if attached, err := c.backends.of(v).Attach(v); err == nil {
			defer attached.Close()
		}
	}
	c.guarding.Lock()
	defer c.guarding.Unlock()
	return c.config.Inventory.Host().RemoveGuard(g)
}

// guardRepairs describes how a repair has changed this root's guards.
func (c Config) guardRepairs(before []blockdev.Guard) (repairs []model.Repair) {
	after, _ := c.guards() // Check reports a failure.
	for _, g := range after {
		if !slices.Contains(before, g) {
			repairs = append(repairs, model.Repair{"device " + g.Number.String(), "guarded for " + g.Holder})
		}
	}
	for _, g := range before {
		if !slices.Contains(after, g) {
			repairs = append(repairs, model.Repair{"device " + g.Number.String(), "no longer guarded for " + g.Holder})
		}
	}
	return repairs
}
