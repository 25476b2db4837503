package controller

import (
	"context"
	"slices"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/kube"
)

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

// contest tells a node which of its disks other nodes select too. A silent node
// still counts, since it may be writing.
func (c *controller) contest(ctx context.Context, id string) error {
	seen := c.storages.Get(id)
	if seen == nil {
		return nil
	}
	var contested []v1alpha1.ContestedDisk
	for _, d := range seen.Status.Disks {
		var rivals []string
		for _, other := range c.storages.Indexed(diskKey(seen, d)) {
			if other.Name != id {
				rivals = append(rivals, other.Name)
			}
		}
		if len(rivals) > 0 {
			contested = append(contested, v1alpha1.ContestedDisk{Disk: d.ID, Node: slices.Min(rivals)})
		}
	}
	if slices.Equal(contested, seen.Spec.Contested) {
		return nil
	}
	storage := seen.DeepCopy()
	storage.Spec.Contested = contested
	_, err := c.Client.NodeStorages.Update(ctx, storage) // The server ignores the trimmed status.
	return kube.IgnoreNotFound(err)
}
