package controller

import (
	"cmp"
	"context"
	"slices"
	"time"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model/nodecapacity"
)

// settlePeriod is how long a disk must be one node's alone before it is cleared, so
// that a disk which is attached to several nodes at once is reported by them all.
// One that reports it later still finds it contested, and never takes it.
const settlePeriod = 2 * time.Second

// diskKey is equal on all the nodes that reach one disk, or empty for a disk
// that no Pool selects or that cannot be compared.
func diskKey(storage *v1alpha1.NodeStorage, d v1alpha1.DiskStatus) string {
	switch {
	case d.Pool == "" || d.Path == "":
		return ""
	case d.Worldwide:
		return d.ID
	case storage.Status.BootID != "":
		return storage.Status.BootID + "/" + d.ID
	}
	return ""
}

func selectedDisks(storage *v1alpha1.NodeStorage) (keys []string) {
	if storage == nil {
		return nil
	}
	for _, d := range storage.Status.Disks {
		if key := diskKey(storage, d); key != "" {
			keys = append(keys, key)
		}
	}
	return keys
}

func (c *controller) disksChanged(old, current *v1alpha1.NodeStorage) {
	c.diskWork.Add(kube.Either(old, current).Name)
	if was, is := selectedDisks(old), selectedDisks(current); !slices.Equal(was, is) {
		for _, key := range slices.Concat(was, is) {
			for _, rival := range c.storages.Indexed(key) {
				c.diskWork.Add(rival.Name)
			}
		}
	}
}

// contest tells a node which of its disks other nodes select too, and clears the
// others for its Pools. A silent node still counts, since it may be writing.
func (c *controller) contest(ctx context.Context, id string) error {
	seen := c.storages.Get(id)
	if seen == nil {
		delete(c.uncontestedSince, id)
		return nil
	}
	var contested []v1alpha1.ContestedDisk
	var cleared []string
	waiting := map[string]time.Time{}
	for _, d := range seen.Status.Disks {
		since := cmp.Or(c.uncontestedSince[id][d.ID], time.Now())
		switch rival := c.rivalFor(seen, d); {
		case d.Pool == "" || d.Path == "":
		case rival != "":
			contested = append(contested, v1alpha1.ContestedDisk{Disk: d.ID, Node: rival})
		case slices.Contains(seen.Spec.Cleared, d.ID), time.Since(since) >= settlePeriod && !c.mayYetBeSelected(seen, d):
			cleared = append(cleared, d.ID)
		default:
			waiting[d.ID] = since
		}
	}
	if len(waiting) > 0 {
		c.diskWork.AddAfter(id, settlePeriod/4)
	}
	if !slices.Equal(contested, seen.Spec.Contested) || !slices.Equal(cleared, seen.Spec.Cleared) {
		storage := seen.DeepCopy()
		storage.Spec.Contested, storage.Spec.Cleared = contested, cleared
		// The server ignores the trimmed status.
		if _, err := c.Client.NodeStorages.Update(ctx, storage); err != nil {
			return kube.IgnoreNotFound(err)
		}
	}
	c.uncontestedSince[id] = waiting
	return nil
}

// rivalFor returns the ID of another node that selects a node's disk, or "".
func (c *controller) rivalFor(storage *v1alpha1.NodeStorage, d v1alpha1.DiskStatus) (rival string) {
	for _, other := range c.storages.Indexed(diskKey(storage, d)) {
		if other.Name != storage.Name && (rival == "" || other.Name < rival) {
			rival = other.Name
		}
	}
	return rival
}

// mayYetBeSelected says whether a live node that reaches the disk has seen other
// versions of the Pools than this one has. A silent node can take no new disk.
func (c *controller) mayYetBeSelected(storage *v1alpha1.NodeStorage, d v1alpha1.DiskStatus) bool {
	return slices.ContainsFunc(c.storages.List(), func(other *v1alpha1.NodeStorage) bool {
		if other.Status.PoolsDigest == storage.Status.PoolsDigest || nodecapacity.Silence(other) != "" {
			return false
		}
		// A node reports the disks that it does not select too, but for loop devices and partitions.
		return storage.Status.BootID != "" && other.Status.BootID == storage.Status.BootID ||
			d.Worldwide && slices.ContainsFunc(other.Status.Disks, func(its v1alpha1.DiskStatus) bool { return its.ID == d.ID })
	})
}
