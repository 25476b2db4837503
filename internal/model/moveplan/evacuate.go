package moveplan

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/nodecapacity"
)

// SpecFor returns the spec with a volume as its subject: by its claim, if it has one.
func (c *Cluster) SpecFor(v *v1alpha1.Volume, spec v1alpha1.VolumeMoveSpec) v1alpha1.VolumeMoveSpec {
	if claim := c.Claims[v.Spec.ClaimNamespace+"/"+v.Spec.ClaimName]; c.volumeOf(claim) == v {
		spec.ClaimNamespace, spec.ClaimName = claim.Namespace, claim.Name
	} else {
		spec.Volume = v.Name
	}
	return spec
}

// PlanAll plans a move like the template for each of the volumes that no other takes along, so that all fit
// together. The claims come first, the largest first. It leaves out those that are moving, or that go with their pods,
// and fails with every reason why one cannot move. Each move has its node in its spec, and its plan in its status.
func (c *Cluster) PlanAll(volumes []*v1alpha1.Volume, template v1alpha1.VolumeMoveSpec) (moves []*v1alpha1.VolumeMove, refusals error) {
	volumes = slices.SortedFunc(slices.Values(volumes), func(a, b *v1alpha1.Volume) int {
		rank := func(v *v1alpha1.Volume) int64 {
			if v.Spec.Snapshot != nil {
				return 0
			}
			return -model.VolumeOf(v).SizeBytes
		}
		return cmp.Or(cmp.Compare(rank(a), rank(b)), cmp.Compare(a.Name, b.Name))
	})
	later := *c
	for i, v := range volumes {
		if later.Moving(v.Name) != nil || !nodecapacity.Holds(v) && v.Status.Phase != v1alpha1.VolumeLost || v.Spec.Erase || v.Spec.Forgotten {
			continue
		}
		move := &v1alpha1.VolumeMove{ObjectMeta: metav1.ObjectMeta{UID: types.UID(fmt.Sprint("planned-", i))}, Spec: c.SpecFor(v, template)}
		var err error
		if move.Status, err = later.Plan(move); err == nil {
			move.Spec.Node = move.Status.Node
			moves, later.Moves = append(moves, move), append(slices.Clip(later.Moves), move)
		} else if !errors.Is(err, ErrEphemeral) {
			refusals = errors.Join(refusals, err)
		}
	}
	return moves, refusals
}
