package generic

import (
	"cmp"
	"strings"
)

// maxClaimables bounds the devices that a node publishes in ResourceSlices.
const maxClaimables = 4096

// Claimable is one share of a device that is offered through DRA.
type Claimable struct {
	// Name is a DNS label that lasts as long as the device's paths do.
	Name string
	// Resource is the name that the configuration gives the device.
	Resource string
	Files    []File
	// Check says why a container cannot be given it now.
	Check func() error
}

func (s *Set) claimables() (all []Claimable) {
	wanted := 0
	for _, d := range s.config.devices {
		if !d.claimed {
			continue
		}
		named := map[string]bool{}
		for _, b := range s.guard.discover(d) {
			if s.guard.check(b) != nil {
				continue
			}
			share := Claimable{Resource: d.name, Files: b.files, Check: func() error { return cmp.Or(s.guard.check(b), b.fault()) }}
			wanted += b.count
			for replica := range min(b.count, maxClaimables-len(all)) {
				share.Name = strings.TrimRight(d.name[:min(len(d.name), 40)], "-") + "-" + b.id(replica)[:20]
				if !named[share.Name] {
					all, named[share.Name] = append(all, share), true
				}
			}
		}
	}
	crowded := wanted > maxClaimables
	if crowded && !s.crowded {
		s.options.Log.Warn("Leaving out the devices for DRA that pass the limit of a node", "devices", wanted, "limit", maxClaimables)
	}
	s.crowded = crowded
	return all
}
