package inventory

import (
	"slices"
	"strings"

	"berth.io/berth/internal/host/blockdev"
)

// stackLoop puts a loop device on the block device beneath it, if it is over one.
func (r *reader) stackLoop(d *device, byPath map[string]*device) {
	name := ""
	number, overDevice := r.host.BackingDevice(d.Name)
	if overDevice {
		name = r.host.Name(number)
	} else if backing := byPath[d.BackingFile]; backing != nil {
		name = backing.Name
	}
	backing := r.seen[name]
	if name != "" {
		d.below = []string{name}
	}
	if backing != nil {
		backing.Holders = append(backing.Holders, d.Name)
	}
	// An administrator stacks a loop device on a node in /dev. A kubelet does so on a node that it has bound elsewhere.
	if named, _ := blockdev.NumberAt(d.BackingFile); overDevice && (named != number || !strings.HasPrefix(d.BackingFile, r.host.Dev+"/")) {
		d.Tenant = "it is a kubelet's or another program's loop device over device " + number.String()
		if backing != nil {
			backing.Tenant = "it is in use by " + d.Name
		}
	}
}

// markGuarded flags the devices that share bytes with one whose number a pod has: that device, and those that rest on it.
func (r *reader) markGuarded(devices []*device) {
	guards, _ := r.host.Guards() // Scan has just listed the same directory.
	guarded := map[blockdev.Number]blockdev.Guard{}
	for _, guard := range guards {
		guarded[guard.Number] = guard
	}
	for _, top := range devices {
		for d, steps := top, 0; d != nil && steps < len(r.seen); d, steps = r.seen[d.below[0]], steps+1 {
			for _, node := range d.nodes() {
				if guard, ok := guarded[node.Number]; ok {
					top.Guarded, top.Tenant = true, guardedBy(guard)
				}
			}
			if len(d.below) != 1 {
				break
			}
		}
	}
}

func guardedBy(guard blockdev.Guard) string {
	return "a pod has it, and " + guard.Loop + " guards its number"
}

// tenant is Disk.Tenant as it is now, since a guard may have come after the scan, or gone.
func (inv *Inventory) tenant(d Disk) string {
	if d.Tenant != "" && !d.Guarded {
		return d.Tenant
	}
	guards, err := inv.host.Guards()
	if err != nil {
		return "it may be a pod's: " + err.Error()
	}
	r := inv.newReader()
	// What it is a partition of, or a loop device over.
	var beneath []blockdev.Number
	for below, ok := r.device(d.Name); ok && len(beneath) <= len(d.Beneath); {
		beneath = append(beneath, below.Number)
		name := ""
		if below.Kind == Partition {
			name = below.below[0]
		} else if number, overDevice := inv.host.BackingDevice(below.Name); overDevice {
			name = inv.host.Name(number)
		}
		below, ok = r.device(name)
	}
	for _, guard := range guards {
		if d.Has(guard.Number) || slices.Contains(beneath, guard.Number) {
			return guardedBy(guard)
		}
	}
	return ""
}
