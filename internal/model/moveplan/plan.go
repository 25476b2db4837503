// Package moveplan decides what moves with a claim, and where to. The controller and the
// commands all call it, so a dry run says what a move would do. It never does I/O.
package moveplan

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/nodecapacity"
	"berth.io/berth/internal/model/placement"
)

// ErrEphemeral means that a claim is deleted with its pod, which a move would evict.
var ErrEphemeral = errors.New("is deleted with its pod, so it cannot move")

// Cluster is all that plans depend on. The maps are by name, after the namespace and a slash.
type Cluster struct {
	Nodes      map[string]*corev1.Node
	Storages   map[string]*v1alpha1.NodeStorage
	Volumes    map[string]*v1alpha1.Volume
	Persistent map[string]*corev1.PersistentVolume
	Claims     map[string]*corev1.PersistentVolumeClaim
	Pods       []*corev1.Pod
	// Moves are those that are under way, or are planned before this one.
	Moves []*v1alpha1.VolumeMove
}

// Plan returns the status that a move starts with, or says why it cannot be made.
func (c *Cluster) Plan(move *v1alpha1.VolumeMove) (v1alpha1.VolumeMoveStatus, error) {
	spec := move.Spec
	first, err := c.Subject(spec)
	if err != nil {
		return v1alpha1.VolumeMoveStatus{}, err
	}
	if spec.Promote != nil {
		return c.planPromotion(move, first)
	}
	targets, err := c.targets(spec, first)
	if err != nil {
		return v1alpha1.VolumeMoveStatus{}, err
	}
	p, err := c.gather(move, first, targets[0] != first.Spec.Node)
	if err != nil {
		return v1alpha1.VolumeMoveStatus{}, err
	}
	var best v1alpha1.VolumeMoveStatus
	var refusals []string
	bestScore := -1
	for _, id := range targets {
		switch status, score, err := p.to(id); {
		case err != nil:
			refusals = append(refusals, fmt.Sprintf("node %q: %v", id, err))
		case len(status.Volumes) > len(best.Volumes) || len(status.Volumes) == len(best.Volumes) && score > bestScore:
			best, bestScore = status, score
		}
	}
	const mostRefusals = 5
	switch {
	case bestScore >= 0:
		return best, nil
	case len(refusals) > mostRefusals:
		refusals = append(refusals[:mostRefusals], fmt.Sprintf("and %d more nodes", len(refusals)-mostRefusals))
	}
	return best, fmt.Errorf("%s cannot move to %s", Describe(first), strings.Join(refusals, "; "))
}

// Subject returns the Volume that a spec names.
func (c *Cluster) Subject(spec v1alpha1.VolumeMoveSpec) (*v1alpha1.Volume, error) {
	if spec.Volume != "" {
		if v := c.Volumes[spec.Volume]; v != nil {
			return v, nil
		}
		return nil, fmt.Errorf("volume %q is %w", spec.Volume, model.ErrNotFound)
	}
	key := spec.ClaimNamespace + "/" + spec.ClaimName
	switch claim := c.Claims[key]; {
	case claim == nil:
		return nil, fmt.Errorf("claim %s is %w", key, model.ErrNotFound)
	case claim.Spec.VolumeName == "":
		return nil, fmt.Errorf("claim %s has no volume yet", key)
	case c.Persistent[claim.Spec.VolumeName] != nil && handle(c.Persistent[claim.Spec.VolumeName]) == "":
		return nil, fmt.Errorf("claim %s is not berth's; berth volume adopt makes it so", key)
	case c.volumeOf(claim) == nil:
		return nil, fmt.Errorf("claim %s has lost its PersistentVolume or its Volume, or is moving already; see berth check", key)
	default:
		return c.volumeOf(claim), nil
	}
}

func handle(pv *corev1.PersistentVolume) string {
	if pv == nil || pv.Spec.CSI == nil || pv.Spec.CSI.Driver != v1alpha1.CSIDriverName {
		return ""
	}
	return pv.Spec.CSI.VolumeHandle
}

// volumeOf returns nil unless the claim is bound to a volume of berth's.
func (c *Cluster) volumeOf(claim *corev1.PersistentVolumeClaim) *v1alpha1.Volume {
	if claim == nil {
		return nil
	}
	pv := c.Persistent[claim.Spec.VolumeName]
	if pv == nil || pv.Spec.ClaimRef == nil || pv.Spec.ClaimRef.UID != claim.UID {
		return nil
	}
	return c.Volumes[handle(pv)]
}

// Describe names a Volume as its owner knows it.
func Describe(v *v1alpha1.Volume) string {
	switch d := model.DemandOf(v); {
	case d.ClaimName == "":
		return "volume " + v.Name
	case d.Snapshot:
		return "snapshot " + d.ClaimNamespace + "/" + d.ClaimName
	default:
		return "claim " + d.ClaimNamespace + "/" + d.ClaimName
	}
}

// NodeID returns the ID of the node that has that ID or name, or "".
func (c *Cluster) NodeID(name string) string {
	if c.Storages[name] != nil {
		return name
	}
	if node := c.Nodes[name]; node != nil {
		return nodecapacity.NodeID(node)
	}
	return ""
}

// Node returns the Node that has an ID, or nil.
func (c *Cluster) Node(id string) *corev1.Node {
	if node := c.Nodes[id]; node != nil && nodecapacity.NodeID(node) == id {
		return node
	}
	for _, node := range c.Nodes {
		if nodecapacity.NodeID(node) == id {
			return node
		}
	}
	return nil
}

// targets returns the IDs of the nodes to try: the volume's own alone, or else others.
func (c *Cluster) targets(spec v1alpha1.VolumeMoveSpec, v *v1alpha1.Volume) (ids []string, _ error) {
	own, pool := v.Spec.Node, cmp.Or(spec.Pool, v.Spec.Pool)
	switch id := c.NodeID(spec.Node); {
	case spec.Node != "" && id == "":
		return nil, fmt.Errorf("node %q is %w", spec.Node, model.ErrNotFound)
	case id == own && pool == v.Spec.Pool && !c.draining(v):
		return nil, fmt.Errorf("%s is in pool %q on node %q already", Describe(v), pool, own)
	case id != "":
		return []string{id}, nil
	case pool != v.Spec.Pool && c.hasPool(own, pool):
		return []string{own}, nil
	}
	for _, id := range slices.Sorted(maps.Keys(c.Storages)) {
		if id != own && c.hasPool(id, pool) {
			ids = append(ids, id)
		}
	}
	switch {
	case len(ids) == 0 && c.hasPool(own, pool):
		return nil, fmt.Errorf("%s cannot move: no node but its own has a pool %q", Describe(v), pool)
	case len(ids) == 0:
		return nil, fmt.Errorf("%s cannot move: no node has a pool %q", Describe(v), pool)
	}
	return ids, nil
}

func (c *Cluster) hasPool(id, name string) bool {
	return c.Storages[id] != nil && slices.ContainsFunc(c.Storages[id].Status.Pools, func(p v1alpha1.PoolRoom) bool { return p.Name == name })
}

// draining says whether a volume has a whole disk that is being drained.
func (c *Cluster) draining(v *v1alpha1.Volume) bool {
	storage := c.Storages[v.Spec.Node]
	return storage != nil && slices.ContainsFunc(storage.Status.Disks, func(d v1alpha1.DiskStatus) bool {
		return d.Volume == v.Name && d.State == string(model.DiskDraining)
	})
}

// Moving returns the move that has a volume, or nil.
func (c *Cluster) Moving(volume string) *v1alpha1.VolumeMove {
	for _, move := range c.Moves {
		if !move.Status.Ended() && slices.ContainsFunc(move.Status.Volumes, func(v v1alpha1.MovingVolume) bool { return v.Name == volume }) {
			return move
		}
	}
	return nil
}

// arriving returns the moves but one that are yet to take their volumes to a node.
func (c *Cluster) arriving(id string, but types.UID) []*v1alpha1.VolumeMove {
	return slices.DeleteFunc(slices.Clone(c.Moves), func(m *v1alpha1.VolumeMove) bool {
		return m.UID == but || m.Status.Node != id || m.Status.Outcome != ""
	})
}

// capacity returns what a node can still give, once its standbys and the other moves have their room.
func (c *Cluster) capacity(id string, but types.UID) placement.Node {
	var own []*v1alpha1.Volume
	for _, v := range c.Volumes {
		if v.Spec.Node == id {
			own = append(own, v)
		}
	}
	promised := c.promisedStandbys(id)
	for _, move := range c.arriving(id, but) {
		for _, moving := range move.Status.Volumes {
			if v := c.Volumes[moving.Name]; v != nil && !c.lends(id, moving) && !nodecapacity.Counted(c.Storages[id], model.IncomingName(moving.Transfer)) {
				promised = append(promised, demand(v, moving))
			}
		}
	}
	return nodecapacity.Subtract(nodecapacity.Capacity(c.Storages[id], own), promised)
}

// demand returns what a volume needs where it moves to.
func demand(v *v1alpha1.Volume, moving v1alpha1.MovingVolume) placement.Demand {
	d := model.VolumeOf(v).Destination(moving.Transfer, moving.Pool)
	d.Spread = v.Spec.Spread
	return d
}
