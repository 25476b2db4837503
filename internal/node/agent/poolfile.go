package agent

import (
	"context"
	"log/slog"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/api/equality"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/logonce"
	"berth.io/berth/internal/host/manifestfile"
	"berth.io/berth/internal/model/manifest"
)

// PoolFile is where an agent that has no API server gets its Pools.
type PoolFile struct {
	// Path is an absolute path of a manifest file or directory.
	Path string
	// Selected says whether a Pool applies to this node.
	Selected func(*v1alpha1.Pool) bool
	Log      *slog.Logger
}

// Read returns the Pools that apply to this node, and leaves other kinds alone. Its error is a *manifest.Error.
func (f PoolFile) Read() ([]v1alpha1.Pool, error) {
	return f.poolsIn(manifestfile.Read([]string{f.Path}, nil))
}

func (f PoolFile) poolsIn(set *manifest.Set, err error) (pools []v1alpha1.Pool, _ error) {
	if err != nil {
		return nil, err
	}
	set.Documents = slices.DeleteFunc(set.Documents, func(d manifest.Document) bool { return manifest.KeyOf(d.Object).Kind != "Pool" })
	if err := set.CheckReferences(nil); err != nil {
		return nil, err
	}
	for _, d := range set.Documents {
		if pool := d.Object.(*v1alpha1.Pool); f.Selected(pool) {
			pools = append(pools, *pool)
		} else {
			f.Log.Info("leaving out a Pool whose nodeSelector does not match", "pool", pool.Name)
		}
	}
	return pools, nil
}

// Follow calls set whenever the Pools differ from those in force, until ctx ends. An
// edit that cannot be read whole or set is logged, and leaves the last good one in force.
func (f PoolFile) Follow(ctx context.Context, inForce []v1alpha1.Pool, set func(context.Context, []v1alpha1.Pool) error) error {
	var faults logonce.Filter
	return manifestfile.Watch(ctx, f.Path, time.Minute, func() (settled bool) {
		pools, err := f.poolsIn(manifestfile.ReadWhole(f.Path))
		if err == nil && !equality.Semantic.DeepEqual(pools, inForce) {
			if err = set(ctx, pools); err == nil {
				inForce = pools
				f.Log.Info("the edited Pools are in force", "count", len(pools))
			}
		}
		if faults.Fresh(err) && ctx.Err() == nil {
			f.Log.Error("keeping the Pools that are in force", "error", err)
		}
		return err == nil
	})
}
