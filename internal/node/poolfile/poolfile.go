// Package poolfile keeps the Pools of a manifest file or directory in force, for
// an agent that has no API server. It never acts on a file that it cannot read whole.
package poolfile

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/api/equality"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model/manifest"
)

// resync is how often the files are read though no change was seen.
const resync = time.Minute

// Source is where Pools come from.
type Source struct {
	// Path is an absolute path of a file or a directory.
	Path string
	// Selected says whether a Pool applies to this node.
	Selected func(*v1alpha1.Pool) bool
	Log      *slog.Logger
}

// Read returns the Pools that apply to this node. It leaves other kinds alone,
// and its error is a *manifest.Error.
func (s Source) Read() (pools []v1alpha1.Pool, _ error) {
	set, err := manifest.Read([]string{s.Path}, nil)
	if err != nil {
		return nil, err
	}
	set.Documents = slices.DeleteFunc(set.Documents, func(d manifest.Document) bool {
		_, isPool := d.Object.(*v1alpha1.Pool)
		return !isPool
	})
	if err := set.CheckReferences(nil); err != nil {
		return nil, err
	}
	for _, d := range set.Documents {
		if pool := d.Object.(*v1alpha1.Pool); s.Selected(pool) {
			pools = append(pools, *pool)
		} else {
			s.Log.Info("leaving out a Pool whose nodeSelector does not match", "pool", pool.Name)
		}
	}
	return pools, nil
}

// Follow calls set whenever the Pools differ from those in force, until ctx ends. An
// edit that cannot be read or set is logged, and leaves the last good one in force.
func (s Source) Follow(ctx context.Context, inForce []v1alpha1.Pool, set func(context.Context, []v1alpha1.Pool) error) error {
	said := ""
	return manifest.Watch(ctx, s.Path, resync, func() (settled bool) {
		pools, err := s.readWhole()
		if err == nil && !equality.Semantic.DeepEqual(pools, inForce) {
			if err = set(ctx, pools); err == nil {
				s.Log.Info("the edited Pools are in force", "count", len(pools))
			}
		}
		if err == nil {
			inForce, said = pools, ""
		} else if err.Error() != said && ctx.Err() == nil {
			said = err.Error()
			s.Log.Error("keeping the Pools that are in force", "error", err)
		}
		return err == nil
	})
}

// readWhole is Read, unless a file is still being written.
func (s Source) readWhole() ([]v1alpha1.Pool, error) {
	files, notDirectory := manifest.Files(s.Path)
	if notDirectory != nil {
		files = []string{s.Path}
	}
	if i := slices.IndexFunc(files, manifest.BeingWritten); i >= 0 {
		return nil, fmt.Errorf("%s is still being written", files[i])
	}
	return s.Read()
}
