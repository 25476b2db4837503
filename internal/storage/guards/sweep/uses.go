package sweep

import (
	"cmp"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/host/kubeletdir"
	"berth.io/berth/internal/host/kubeletdir/checkpoint"
	"berth.io/berth/internal/host/kubeletdir/prepared"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/disks"
	"berth.io/berth/internal/storage/guards"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/podstate"
	"berth.io/berth/internal/storage/pool"
)

// use is a device number that a pod is seen to have.
type use struct {
	holder guards.Holder
	number blockdev.Number
	// subject is a Finding's.
	subject string
	// volume is set for a raw volume, and byTable if only the mount table showed its use.
	volume  string
	byTable bool
}

func (u use) guarded(held []blockdev.Guard) bool {
	return slices.ContainsFunc(held, func(g blockdev.Guard) bool { return u.holder.Has(g) && g.Number == u.number })
}

// finder finds the uses in a view.
type finder struct{ pool.View }

// volumeUses finds the numbers under which raw volumes are published: at a
// kubelet's own paths, and if asked, which is slower, anywhere in the mount table.
func (v finder) volumeUses(anywhere bool) (uses []use) {
	published := v.Kubelet.Published()
	table := sync.OnceValue(func() filesystem.Table { table, _ := filesystem.ReadTable(); return table })
	for record := range v.State.Volumes.All() {
		if record.FSType != "" || record.Phase != ledger.Ready {
			continue
		}
		u := use{holder: guards.VolumeHolder(record.Name), subject: "volume " + record.Name, volume: record.Name}
		for _, u.number = range published[record.Name] {
			if u.number != (blockdev.Number{}) {
				uses = append(uses, u)
			}
		}
		if !anywhere || len(published[record.Name]) > 0 {
			continue
		}
		if device, err := pool.DeviceOf(v.Of(record), record); err == nil && len(table().Of(device)) > 0 {
			u.number, u.byTable = device.Number, true
			uses = append(uses, u)
		}
	}
	return uses
}

// diskUses finds the numbers that running pods have of their raw disks. Where a
// holder has no guard, its containers may have a number that the disk has lost.
func (v finder) diskUses(held []blockdev.Guard) (uses []use) {
	running := sync.OnceValue(v.Kubelet.Running)
	for _, record := range v.State.SortedDisks() {
		if !v.Kubelet.GivenRaw(record) {
			continue
		}
		var roots []string
		for _, pod := range podstate.PodsOf(record) {
			roots = append(roots, running()[pod]...)
		}
		u := use{holder: guards.DiskHolder(record.Owner), subject: "disk " + string(record.ID)}
		if d, err := disks.Identify(v.Snapshot, record); err == nil && len(roots) > 0 {
			u.number = d.Number
			uses = append(uses, u)
		}
		if slices.ContainsFunc(held, u.holder.Has) {
			continue
		}
		for _, u.number = range numbersIn(roots, record) {
			uses = append(uses, u)
		}
	}
	return uses
}

// numbersIn returns the numbers that containers have at the paths which a disk gets by default.
func numbersIn(roots []string, record ledger.Disk) (numbers []blockdev.Number) {
	for _, root := range roots {
		for _, dir := range []string{record.Pool, ""} {
			if number, ok := blockdev.NumberAt(filepath.Join(root, "dev/berth", dir, record.ID.Short())); ok {
				numbers = append(numbers, number)
			}
		}
	}
	return numbers
}

// pathUses finds the block devices that running pods have by path, if they have no guard at all.
func (v finder) pathUses(held []blockdev.Guard) (uses []use) {
	grants, _ := checkpoint.Read(cmp.Or(v.Kubelet.PluginDir, filepath.Join(v.Kubelet.LikelyDir, "device-plugins")))
	running := sync.OnceValue(v.Kubelet.Running)
	for _, grant := range grants {
		u := use{holder: guards.PodDevices(grant.Pod), subject: "pod " + string(grant.Pod)}
		if !grant.ByPath() || slices.ContainsFunc(held, u.holder.Has) {
			continue
		}
		for _, device := range grant.Response.GetDevices() {
			if u.number, _ = blockdev.NumberAt(device.GetHostPath()); v.diskAt(u.number).ID != "" && len(running()[string(grant.Pod)]) > 0 {
				uses = append(uses, u)
			}
		}
	}
	return uses
}

// claimPathUses finds the disks that the ResourceClaims of berth's kubelet have by path, if they have no guard at all.
func (v finder) claimPathUses(held []blockdev.Guard) (uses []use) {
	kubelet := v.Kubelet
	kubelet.Dir = kubelet.LikelyDir
	running := sync.OnceValue(kubelet.Running)
	claims, _ := prepared.Read(kubeletdir.Dir(kubelet.Dir).CDI())
	for claim, files := range claims {
		u := use{holder: guards.ClaimDevices(claim)}
		for _, path := range files.Nodes {
			if u.number, _ = blockdev.NumberAt(path); v.diskAt(u.number).ID != "" && !slices.ContainsFunc(held, u.holder.Has) && len(running()) > 0 {
				uses = append(uses, u)
			}
		}
	}
	return uses
}

// diskAt returns the disk that has a number, or the zero Disk.
func (v finder) diskAt(number blockdev.Number) inventory.Disk {
	if i := slices.IndexFunc(v.Snapshot.Disks, func(d inventory.Disk) bool { return d.Has(number) }); i >= 0 {
		return v.Snapshot.Disks[i]
	}
	return inventory.Disk{}
}

// Check reports each number that a pod has which is unguarded, or means what is not the pod's.
func Check(view pool.View) (found model.Findings) {
	v := finder{view}
	held, err := v.Guards.List()
	if err != nil {
		found.Add("guards", err)
		return found
	}
	uses := slices.Concat(v.volumeUses(true), v.diskUses(held), v.pathUses(held), v.claimPathUses(held))
	for _, g := range held {
		uses = append(uses, use{holder: guards.Holder(g.Holder), number: g.Number})
	}
	host, problems := v.Inventory.Host(), map[model.Finding]bool{}
	for _, u := range uses {
		subject, wrong := v.meaning(u)
		switch subject = cmp.Or(subject, u.subject); {
		case wrong && host.HasMedium(u.number):
			now := cmp.Or(string(v.diskAt(u.number).ID), host.Name(u.number))
			problems[model.Finding{Subject: subject, Problem: fmt.Sprintf("a pod has device number %v for it, which now means %s: delete that pod", u.number, now)}] = true
		case u.guarded(held):
		case host.Name(u.number) == "":
			problems[model.Finding{Subject: subject, Problem: fmt.Sprintf("a pod has device number %v, which has gone and may come to mean another disk: delete that pod", u.number)}] = true
		default:
			problems[model.Finding{Subject: subject, Problem: fmt.Sprintf("a pod has device number %v, and no guard keeps it from coming to mean something else: restart berth", u.number)}] = true
		}
	}
	return slices.SortedFunc(maps.Keys(problems), func(a, b model.Finding) int { return strings.Compare(a.String(), b.String()) })
}

// meaning names what a number was given for, and says whether it leads anywhere else.
func (v finder) meaning(u use) (subject string, wrong bool) {
	d := v.diskAt(u.number)
	if u.holder.Is(guards.PodPaths, guards.ClaimPaths) {
		kind, uid, _ := strings.Cut(strings.TrimPrefix(string(u.holder), "berth/"), "-path/")
		return fmt.Sprintf("a device of %s %s", kind, uid), d.ID != "" && !disks.Unowned(v.State, d)
	}
	for record := range v.State.Volumes.All() {
		if u.holder.Is(guards.RawVolume) && guards.VolumeHolder(record.Name) == u.holder {
			device, err := pool.DeviceOf(v.Of(record), record)
			return "volume " + record.Name, (err != nil || device.Number != u.number) && (d.ID == "" || d.ID != record.Disk)
		}
	}
	for _, record := range v.State.SortedDisks() {
		if record.Owner.UID == "" || guards.DiskHolder(record.Owner) != u.holder {
			continue
		}
		if record.ID == d.ID {
			return "disk " + string(record.ID), false
		}
		subject = "a disk of " + record.Owner.String()
	}
	return subject, subject != ""
}
