package moveplan

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/nodecapacity"
)

// planPromotion takes along the other claims of the volume's pods, as far as their standbys are on the same node.
func (c *Cluster) planPromotion(move *v1alpha1.VolumeMove, first *v1alpha1.Volume) (status v1alpha1.VolumeMoveStatus, _ error) {
	if err := c.checkPromotable(move, first); err != nil {
		return status, err
	}
	parties := c.parties(func(v *v1alpha1.Volume) bool {
		return v.Spec.Node == first.Spec.Node && v.Spec.Snapshot == nil && !v.Spec.Erase && !v.Spec.Forgotten
	})
	p := parties[slices.IndexFunc(parties, func(p *party) bool { return slices.Contains(p.volumes, first) })]
	p.move, p.claims = move, map[string]*corev1.PersistentVolumeClaim{}
	for _, claim := range c.Claims {
		if v := c.volumeOf(claim); v != nil {
			p.claims[v.Name] = claim
		}
	}
	others := slices.DeleteFunc(p.volumes, func(v *v1alpha1.Volume) bool {
		return v == first || p.claims[v.Name] != nil && Ephemeral(p.claims[v.Name])
	})
	p.volumes = append([]*v1alpha1.Volume{first}, others...)
	id, err := p.promotedNode()
	if err != nil {
		return status, err
	}
	status = v1alpha1.VolumeMoveStatus{Phase: v1alpha1.MoveCuttingOver, SourceNode: first.Spec.Node, Node: id, Pods: Named(p.pods)}
	note := func(format string, args ...any) { status.Notes = append(status.Notes, fmt.Sprintf(format, args...)) }
	for _, v := range p.volumes {
		standby := StandbyOn(c.Storages[id], v.Name)
		if standby.Moment == nil {
			note("%s has no complete standby on node %q, so a pod that needs it too cannot start until it is given up with berth forget", Describe(v), id)
			continue
		}
		if err := c.checkPromotable(move, v); err != nil {
			return status, err
		}
		moving := p.moving(v)
		moving.Pool, moving.Standby, moving.Moment = standby.Pool, standby.ID, standby.Moment
		if status.Volumes = append(status.Volumes, moving); standby.Damaged {
			note("the standby of %s is damaged: some of it differs from what was sent", Describe(v))
		}
		if standby.SizeBytes < moving.SizeBytes {
			note("the standby of %s has not grown beyond %s, and stays so if its pool has no room", Describe(v), units.Bytes(standby.SizeBytes))
		}
	}
	if err := p.checkPods(id); err != nil {
		note("node %q: %v", id, err)
	}
	return status, nil
}

// promotedNode returns the node that has most of the party's standbys, among those that have the first volume's.
// The one that is being refreshed comes next, and then the later one.
func (p *party) promotedNode() (best string, _ error) {
	first, wanted := p.volumes[0], p.NodeID(p.move.Spec.Node)
	if p.move.Spec.Node != "" && wanted == "" {
		return "", fmt.Errorf("node %q is %w", p.move.Spec.Node, model.ErrNotFound)
	}
	var bestRank []int64
	refusal := fmt.Errorf("%s has no standby", Describe(first))
	if wanted != "" {
		refusal = fmt.Errorf("%s has no standby on node %q", Describe(first), wanted)
	}
	for _, id := range slices.Sorted(maps.Keys(p.Storages)) {
		storage := p.Storages[id]
		standby := StandbyOn(storage, first.Name)
		if standby.ID == "" || id == first.Spec.Node || wanted != "" && id != wanted {
			continue
		}
		if err := checkStandby(storage, standby); err != nil {
			refusal = fmt.Errorf("the standby of %s on node %q cannot be promoted: %w", Describe(first), id, err)
			continue
		}
		rank := []int64{0, 0, standby.Moment.UnixNano()}
		if s := first.Spec.Standby; s != nil && s.Node == id {
			rank[1]++
		}
		for _, v := range p.volumes {
			if StandbyOn(storage, v.Name).Moment != nil {
				rank[0]++
			}
		}
		if slices.Compare(rank, bestRank) > 0 {
			best, bestRank = id, rank
		}
	}
	if best == "" {
		return "", refusal
	}
	return best, nil
}

func checkStandby(storage *v1alpha1.NodeStorage, standby v1alpha1.StandbyStatus) error {
	switch silence := nodecapacity.Silence(storage); {
	case silence != "":
		return errors.New(silence)
	case standby.Moment == nil && standby.Reason != "":
		return errors.New("it shows no moment of the volume: " + standby.Reason)
	case standby.Moment == nil || standby.Pool == "" || Erasing(storage, standby.ID):
		return errors.New("its first refresh has not ended")
	}
	return nil
}

// checkPromotable says why a volume must stay where it is. berth cannot stop a node that it cannot reach, so someone has to say that it is off.
func (c *Cluster) checkPromotable(move *v1alpha1.VolumeMove, v *v1alpha1.Volume) error {
	node := c.Node(v.Spec.Node)
	tainted := node != nil && slices.ContainsFunc(node.Spec.Taints, func(t corev1.Taint) bool { return t.Key == corev1.TaintNodeOutOfService })
	switch other, state := c.Moving(v.Name), model.VolumeOf(v).State; {
	case v.Spec.Snapshot != nil:
		return fmt.Errorf("%s has no standby", Describe(v))
	case v.Spec.Erase || v.Spec.Forgotten:
		return fmt.Errorf("%s has been deleted or given up", Describe(v))
	case other != nil && other.UID != move.UID && (other.Status.Outcome != v1alpha1.MoveCommitted || v.Spec.Move != ""):
		return fmt.Errorf("%s is moving, by VolumeMove %s: cancel that first", Describe(v), other.Name)
	case nodecapacity.Silence(c.Storages[v.Spec.Node]) == "" && state != model.VolumeMissing && state != model.VolumeState(v1alpha1.VolumeLost):
		return fmt.Errorf("node %q is not dead: its berth agent is at work, and has %s; use berth volume move, or if the node has only just died, wait for its agent to count as silent", v.Spec.Node, Describe(v))
	case !tainted && !move.Spec.Promote.SourceIsOff:
		return fmt.Errorf("node %q may only be cut off, with its pods still writing: make sure that it is off, and then give it the taint %s or add --source-is-off", v.Spec.Node, corev1.TaintNodeOutOfService)
	}
	return nil
}

// RecheckPromotion says why a promotion that has been planned must not be committed after all.
func (c *Cluster) RecheckPromotion(move *v1alpha1.VolumeMove) error {
	storage := c.Storages[move.Status.Node]
	for _, moving := range move.Status.Volumes {
		v, err := c.Subject(v1alpha1.VolumeMoveSpec{Volume: moving.Name})
		if err == nil {
			err = c.checkPromotable(move, v)
		}
		if err != nil {
			return err
		}
		if err := checkStandby(storage, StandbyReport(storage, moving.Standby)); err != nil {
			return fmt.Errorf("the standby of %s cannot be promoted: %w", Describe(v), err)
		}
	}
	return nil
}

// Losses says what a promotion gives up, and whether its volumes agree with each other.
func Losses(status v1alpha1.VolumeMoveStatus, now time.Time) (sentences []string) {
	byMoment := map[int64][]string{}
	for _, v := range status.Volumes {
		name := "volume " + v.Name
		if v.ClaimName != "" {
			name = "claim " + v.ClaimNamespace + "/" + v.ClaimName
		}
		if v.Moment != nil {
			byMoment[v.Moment.UnixNano()] = append(byMoment[v.Moment.UnixNano()], name)
		}
	}
	for _, nanos := range slices.Sorted(maps.Keys(byMoment)) {
		moment := time.Unix(0, nanos).UTC()
		sentences = append(sentences, fmt.Sprintf("all that was written to %s after %s (%v ago) is lost",
			strings.Join(byMoment[nanos], " and "), moment.Format(time.RFC3339), max(0, now.Sub(moment)).Round(time.Second)))
	}
	if len(byMoment) > 1 {
		sentences = append(sentences, "these standbys show different moments, so a database that spans them may not recover: restore it from a backup if it does not")
	}
	return sentences
}
