package standalone

import (
	"errors"
	"io/fs"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/standalone/store"
	"berth.io/berth/internal/storage"
)

// relocatePools makes the Pools that lay under a copied or moved root follow it.
func relocatePools(root string, objects store.Objects) error {
	moved, err := storage.RelocatePools(root, store.List[*v1alpha1.Pool](objects))
	if errors.Is(err, fs.ErrPermission) {
		return nil // A dry run takes a root that it may not read for an empty one.
	}
	for _, pool := range moved {
		objects.Put(pool)
	}
	return err
}

func (n *Node) relocateStoredPools() error {
	return n.store.Update(func(objects store.Objects) error { return relocatePools(n.Root, objects) })
}
