// Package sweep compares a root's guards with the device numbers that pods are seen to have.
// It adds those that are missing, and removes a guard only once its use has provably ended.
package sweep

import (
	"errors"
	"os"
	"path/filepath"
	"slices"

	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/internal/base/logonce"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/disks"
	"berth.io/berth/internal/storage/guards"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/podstate"
	"berth.io/berth/internal/storage/pool"
)

// Sweeper keeps a root's guards on the numbers that pods have. Its calls never overlap.
type Sweeper struct {
	disks.Env
	Pools   pool.Set
	Volumes pool.Volumes

	failures logonce.Filter
}

func (s *Sweeper) look() finder { return finder{s.Pools.Now(s.Disks)} }

// Adopt guards the numbers that pods have without one, as after an upgrade,
// and sweeps up. It comes before anything attaches a loop device, which could take such a number.
func (s *Sweeper) Adopt() {
	held, err := s.Guards.List()
	if err == nil {
		view := s.look()
		err = s.addGuards(slices.Concat(view.volumeUses(true), view.diskUses(held)), held)
	}
	if err = errors.Join(err, s.sweepGuards(held)); err != nil {
		s.Log.Error("cannot guard the device numbers that pods have", "error", err)
	}
}

// Tend sweeps up, and replaces a raw volume's guard that someone has detached. A disk's is replaced with its link.
func (s *Sweeper) Tend() {
	held, err := s.Guards.List()
	if err == nil {
		err = errors.Join(s.addGuards(s.look().volumeUses(false), held), s.sweepGuards(held))
	}
	if s.failures.Fresh(err) {
		s.Log.Error("cannot guard the device numbers that pods have", "error", err)
	}
}

func (s *Sweeper) addGuards(uses []use, held []blockdev.Guard) (err error) {
	host := s.Inventory.Host()
	// The vacant ones come first, or another's guard could be given their number.
	vacant := slices.DeleteFunc(slices.Clone(uses), func(u use) bool { return u.guarded(held) || !host.Vacant(u.number) })
	for _, u := range append(vacant, uses...) {
		if u.guarded(held) || host.Name(u.number) == "" {
			continue
		}
		if u.volume == "" {
			err = errors.Join(err, s.Guards.Add(u.holder, u.number, nil))
			continue
		}
		s.Volumes.IfIdle(u.volume, func(ledger.Volume) {
			// It may have been unstaged since it was seen.
			if u.byTable || slices.Contains(s.Kubelet.Published()[u.volume], u.number) {
				err = errors.Join(err, s.Guards.Add(u.holder, u.number, nil))
			}
		})
	}
	return err
}

// sweepGuards removes those of the guards whose holders' use has provably ended.
func (s *Sweeper) sweepGuards(held []blockdev.Guard) (err error) {
	if len(held) == 0 {
		return nil
	}
	pods, podsKnown := podHolders(s.Kubelet)
	published := s.Kubelet.Published()
	for _, g := range held {
		switch h := guards.Holder(g.Holder); {
		case h.Is(guards.RawVolume):
			err = errors.Join(err, s.sweepVolume(g, published))
		case h.Is(guards.PodDisks, guards.PodPaths) && podsKnown && !pods[h]:
			err = errors.Join(err, s.Guards.Remove(h, blockdev.Number{}))
		case h.Is(guards.PodDisks, guards.ClaimDisks):
			err = errors.Join(err, s.Disks.Links.Sweep(h))
		}
	}
	return err
}

// podHolders returns the holders of every pod that has a directory, if the kubelet's can be read.
func podHolders(kubelet podstate.Kubelet) (holders map[guards.Holder]bool, known bool) {
	if kubelet.Dir == "" {
		return nil, false
	}
	entries, err := os.ReadDir(filepath.Join(kubelet.Dir, "pods"))
	holders = map[guards.Holder]bool{}
	for _, entry := range entries {
		holders[guards.DiskHolder(model.Owner{UID: types.UID(entry.Name())})], holders[guards.PodDevices(types.UID(entry.Name()))] = true, true
	}
	return holders, err == nil
}

// sweepVolume is for a raw volume that a kubelet has unpublished and not unstaged.
func (s *Sweeper) sweepVolume(g blockdev.Guard, published map[string][]blockdev.Number) (err error) {
	h := guards.Holder(g.Holder)
	for name := range published {
		if guards.VolumeHolder(name) == h {
			return nil
		}
	}
	// Only the kubelet's own agent is sure to see the mounts that publish it.
	if _, known := podHolders(s.Kubelet); !known {
		return nil
	}
	var volume string
	for _, name := range s.Ledger.State().Volumes.Names() {
		if guards.VolumeHolder(name) == h {
			volume = name
		}
	}
	s.Volumes.IfIdle(volume, func(v ledger.Volume) { err = s.removeIfUnused(g, v) })
	return err
}

// removeIfUnused needs the lock of the guard's volume, which is zero if it is gone.
func (s *Sweeper) removeIfUnused(g blockdev.Guard, v ledger.Volume) error {
	device := blockdev.Node{Path: s.Inventory.Host().Name(g.Number), Number: g.Number}
	if v.Name != "" {
		if now, err := pool.DeviceOf(s.Pools.Of(v), v); err == nil && now.Number == g.Number {
			device = now
		}
	}
	if len(s.Kubelet.Published()[v.Name]) > 0 || s.Kubelet.InPod(v.Name) || pool.InUse(device) {
		return nil
	}
	if v.Name != "" {
		defer s.Pools.Of(v).Retain(v)() // Its last pod may have detached it, and it must stay for the next while it is staged.
	}
	return s.Guards.RemoveOne(g)
}

// Repairs describes how a repair has changed this root's guards.
func Repairs(before, after []blockdev.Guard) (repairs []model.Repair) {
	for _, g := range after {
		if !slices.Contains(before, g) {
			repairs = append(repairs, model.Repair{Subject: "device " + g.Number.String(), Done: "guarded for " + g.Holder})
		}
	}
	for _, g := range before {
		if !slices.Contains(after, g) {
			repairs = append(repairs, model.Repair{Subject: "device " + g.Number.String(), Done: "no longer guarded for " + g.Holder})
		}
	}
	return repairs
}
