package pool

import (
	"slices"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/ledger"
)

// StartsBlank says whether all that a volume's pool ever gives it reads as zeros, even if it gets a filesystem.
func StartsBlank(v ledger.Volume) bool { return v.Kind == placement.File || v.LVM.Thin }

// ForSnapshot names the Pools that could keep a snapshot of a volume, its own first. With asFile, Locate finds the snapshot as a sparse file.
func ForSnapshot(v ledger.Volume, pools []v1alpha1.Pool, asFile bool) (names []string) {
	for _, p := range pools {
		switch kind := KindOf(p); {
		case kind == placement.Whole, asFile && kind != placement.File:
		case p.Name == v.Pool:
			names = slices.Insert(names, 0, p.Name)
		default:
			names = append(names, p.Name)
		}
	}
	return names
}
