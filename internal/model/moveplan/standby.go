package moveplan

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/nodecapacity"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/model/podspec"
)

// StandbyReport returns what a node last said of a standby. It is zero if the node has said nothing.
func StandbyReport(storage *v1alpha1.NodeStorage, id string) v1alpha1.StandbyStatus {
	if storage != nil {
		if i := slices.IndexFunc(storage.Status.Standbys, func(s v1alpha1.StandbyStatus) bool { return s.ID == id }); i >= 0 {
			return storage.Status.Standbys[i]
		}
	}
	return v1alpha1.StandbyStatus{}
}

// Erasing says whether a node has been told to erase a standby.
func Erasing(storage *v1alpha1.NodeStorage, id string) bool {
	return storage != nil && slices.ContainsFunc(storage.Spec.Standbys, func(order v1alpha1.StandbyOrder) bool {
		return order.ID == id && order.Step == v1alpha1.StandbyErase && order.StorageUID == storage.UID
	})
}

// StandbyOn returns a node's copy of a volume, unless that is being erased. It is zero if there is none.
func StandbyOn(storage *v1alpha1.NodeStorage, volume string) (newest v1alpha1.StandbyStatus) {
	if storage == nil {
		return newest
	}
	for _, s := range storage.Status.Standbys {
		if s.Volume == volume && s.Pool != "" && !Erasing(storage, s.ID) && (newest.Moment == nil || newest.Moment.Before(s.Moment)) {
			newest = s
		}
	}
	return newest
}

// StandbyPlaced says whether a standby has a place, given the NodeStorage that it names.
func StandbyPlaced(s *v1alpha1.VolumeStandby, storage *v1alpha1.NodeStorage) bool {
	return s.ID != "" && storage != nil && !StandbyReport(storage, s.ID).Refused && !Erasing(storage, s.ID)
}

// Placeable says whether a Volume's standby may be given a place, or another, just now.
func Placeable(v *v1alpha1.Volume) bool {
	s := v.Spec.Standby
	return s != nil && s.IntervalSeconds > 0 && !s.Promoted && s.Node != v.Spec.Node && v.Spec.Move == "" && model.VolumeOf(v).State == model.VolumeReady
}

// promisedStandbys returns what the standbys that a node has yet to make will take.
func (c *Cluster) promisedStandbys(id string) (demands []placement.Demand) {
	for _, v := range c.Volumes {
		if s := v.Spec.Standby; s != nil && s.Node == id && v.Spec.Node != id && StandbyPlaced(s, c.Storages[id]) && !nodecapacity.Counted(c.Storages[id], model.StandbyName(s.ID)) {
			demands = append(demands, standbyDemands(v, *s)...)
		}
	}
	return demands
}

func standbyDemands(v *v1alpha1.Volume, s v1alpha1.VolumeStandby) []placement.Demand {
	d := model.StandbyDemand(cmp.Or(s.ID, v.Name), model.StandbyTarget(v, s.Pool))
	return []placement.Demand{d, model.JournalDemand(d, s.JournalPool, 0)}
}

// lends says whether a node has a standby that a move of a volume to it would fill, in place of a new copy.
func (c *Cluster) lends(id string, moving v1alpha1.MovingVolume) bool {
	standby := StandbyOn(c.Storages[id], moving.Name)
	return standby.Pool == moving.Pool && standby.JournalPool != ""
}

// parties divides the volumes that match into those that a pod needs together, each sorted by name.
func (c *Cluster) parties(matches func(*v1alpha1.Volume) bool) (parties []*party) {
	of, first := map[string]*party{}, map[string]string{}
	for _, name := range slices.Sorted(maps.Keys(c.Volumes)) {
		if v := c.Volumes[name]; matches(v) {
			of[name] = &party{Cluster: c, move: new(v1alpha1.VolumeMove), away: true, volumes: []*v1alpha1.Volume{v}}
			parties = append(parties, of[name])
		}
	}
	join := func(key string, v *v1alpha1.Volume) {
		key = v.Spec.Node + "/" + key
		first[key] = cmp.Or(first[key], v.Name)
		if to, from := of[first[key]], of[v.Name]; to != from {
			for _, member := range from.volumes {
				of[member.Name] = to
			}
			to.volumes, to.pods, from.volumes = append(to.volumes, from.volumes...), append(to.pods, from.pods...), nil
		}
	}
	for _, name := range slices.Sorted(maps.Keys(of)) {
		v := c.Volumes[name]
		if v.Spec.Group != nil {
			join("group/"+v.Spec.Group.ID, v)
		}
		if s := v.Spec.Standby; s != nil && s.Set != "" {
			join("set/"+s.Set, v)
		}
	}
	for _, pod := range c.Pods {
		for _, v := range c.volumesOf(pod) {
			if of[v.Name] == nil {
				continue
			}
			if join("pod/"+pod.Namespace+"/"+pod.Name, v); !slices.Contains(of[v.Name].pods, pod) {
				of[v.Name].pods = append(of[v.Name].pods, pod)
			}
		}
	}
	for _, p := range parties {
		slices.SortFunc(p.volumes, func(a, b *v1alpha1.Volume) int { return cmp.Compare(a.Name, b.Name) })
	}
	return slices.DeleteFunc(parties, func(p *party) bool { return len(p.volumes) == 0 })
}

// volumesOf returns those that a pod has, or may yet get.
func (c *Cluster) volumesOf(pod *corev1.Pod) (volumes []*v1alpha1.Volume) {
	for _, name := range podspec.ClaimNames(pod) {
		if v := c.volumeOf(c.Claims[pod.Namespace+"/"+name]); v != nil && Active(pod) {
			volumes = append(volumes, v)
		}
	}
	return volumes
}

// PlaceStandbys gives the standbys of each pod's claims one node and one set, or a Problem. It changes the
// cluster's Volumes, and returns those that it has changed. It moves a standby only to join those of its pod.
func (c *Cluster) PlaceStandbys(newID func() string) (changed []*v1alpha1.Volume) {
	for _, p := range c.parties(func(v *v1alpha1.Volume) bool {
		return Placeable(v) && nodecapacity.Silence(c.Storages[v.Spec.Node]) == ""
	}) {
		for i, s := range p.placeStandbys(newID) {
			if v := p.volumes[i]; s != *v.Spec.Standby {
				v.Spec.Standby, changed = &s, append(changed, v)
			}
		}
	}
	return changed
}

func (p *party) placeStandbys(newID func() string) (standbys []v1alpha1.VolumeStandby) {
	together, set := true, ""
	for _, v := range p.volumes {
		s := *v.Spec.Standby
		standbys, set = append(standbys, s), cmp.Or(set, s.Set)
		together = together && StandbyPlaced(&s, p.Storages[s.Node]) && s.Node == standbys[0].Node
	}
	var problem string
	if !together {
		if best, err := p.bestStandbys(); err != nil {
			problem = err.Error()
		} else {
			standbys = best
		}
	}
	set = cmp.Or(set, newID())
	for i := range standbys {
		s := &standbys[i]
		if s.Set, s.Problem = set, problem; s.Node != "" && s.ID == "" {
			s.ID = newID()
		}
		if p.Storages[s.Node] == nil || Erasing(p.Storages[s.Node], s.ID) {
			s.ID, s.Node, s.Pool, s.JournalPool = "", "", "", ""
		}
	}
	return standbys
}

// bestStandbys prefers a node that is not cordoned, then one that has most of the copies, then one on which the pods could run, and then the emptiest.
func (p *party) bestStandbys() (best []v1alpha1.VolumeStandby, _ error) {
	var bestRank []int
	var refusals []string
	for _, id := range slices.Sorted(maps.Keys(p.Storages)) {
		if id == p.volumes[0].Spec.Node {
			continue
		}
		standbys, kept, score, err := p.standbysOn(id)
		if err != nil {
			refusals = append(refusals, fmt.Sprintf("node %q: %v", id, err))
			continue
		}
		truth := map[bool]int{true: 1}
		if rank := []int{truth[!cordoned(p.Node(id))], kept, truth[p.checkPods(id) == nil], score}; slices.Compare(rank, bestRank) > 0 {
			best, bestRank = standbys, rank
		}
	}
	const mostRefusals = 3
	switch {
	case best != nil:
		return best, nil
	case len(refusals) == 0:
		return nil, errors.New("there is no other node")
	case len(refusals) > mostRefusals:
		refusals = append(refusals[:mostRefusals], fmt.Sprintf("and %d more nodes", len(refusals)-mostRefusals))
	}
	what := "no other node can keep it"
	if len(p.volumes) > 1 {
		what += " together with those of its pod's other claims"
	}
	return nil, fmt.Errorf("%s: %s", what, strings.Join(refusals, "; "))
}

func cordoned(node *corev1.Node) bool { return node == nil || node.Spec.Unschedulable }

// standbysOn returns the party's standbys on one node, of which those that are new have no ID, and how many are not.
func (p *party) standbysOn(id string) (standbys []v1alpha1.VolumeStandby, kept, score int, _ error) {
	storage, capacity := p.Storages[id], p.capacity(id, "")
	if silence := nodecapacity.Silence(storage); silence != "" {
		return nil, 0, 0, errors.New(silence)
	}
	var request placement.Request
	for _, v := range p.volumes {
		s := *v.Spec.Standby
		switch there := StandbyOn(storage, v.Name); {
		case s.Node == id && StandbyPlaced(&s, storage):
			kept++
		case there.ID != "":
			s.ID, s.Node, s.Pool, s.JournalPool = there.ID, id, there.Pool, cmp.Or(there.JournalPool, journalPool(capacity, there.Pool))
			kept++
		case cordoned(p.Node(id)):
			return nil, 0, 0, errors.New("it is cordoned")
		case nodecapacity.Counted(storage, v.Name), slices.ContainsFunc(storage.Status.Transfers, func(t v1alpha1.TransferStatus) bool { return t.Old != nil && t.Old.Volume == v.Name }):
			return nil, 0, 0, fmt.Errorf("it still has an old copy of volume %s, which berth check names", v.Name)
		default:
			if s.Node != id || Erasing(storage, s.ID) {
				s.ID = ""
			}
			if s.Node, s.Pool, s.JournalPool = id, v.Spec.Pool, journalPool(capacity, v.Spec.Pool); s.JournalPool == "" {
				return nil, 0, 0, fmt.Errorf("pool %q gives whole disks, and the node has no file or lvm pool for the journal", s.Pool)
			}
			request.Claims = append(request.Claims, standbyDemands(v, s)...)
			if v.Spec.Spread != "" {
				request.Apart = append(request.Apart, placement.Apart{Group: v.Spec.Spread, ClaimName: v.Spec.ClaimName, Pool: s.Pool})
			}
		}
		standbys = append(standbys, s)
	}
	plan, err := placement.Fit(capacity, request)
	return standbys, kept, plan.Score, err
}

// journalPool is a standby's own, unless that gives whole disks. It is then the node's emptiest other, or "".
func journalPool(capacity placement.Node, own string) (name string) {
	if pool, _ := capacity.Pool(own); pool.Kind != placement.Whole {
		return own
	}
	most := int64(-1)
	for _, pool := range capacity.Pools {
		if pool.Kind != placement.Whole && pool.LargestBytes() > most {
			name, most = pool.Name, pool.LargestBytes()
		}
	}
	return name
}

// StandbyOf returns a volume's standby as a listing shows it: the one that is being refreshed, or until that is complete any other that is.
func StandbyOf(v *v1alpha1.Volume, storages map[string]*v1alpha1.NodeStorage) (state model.StandbyState) {
	var own v1alpha1.StandbyStatus
	if s := v.Spec.Standby; s != nil {
		own = StandbyReport(storages[s.Node], s.ID)
		state = model.StandbyState{Node: s.Node, IntervalSeconds: s.IntervalSeconds}
		if own.Damaged {
			own.Reason = "it differs from what was sent"
		}
		for _, id := range []string{v.Spec.Node, s.Node} {
			if silence := nodecapacity.Silence(storages[id]); id != "" && silence != "" {
				own.Reason = "node " + id + ": " + silence
			}
		}
		state.Reason = cmp.Or(s.Invalid, s.Problem, own.Reason, StandbyReport(storages[v.Spec.Node], s.ID).Reason)
	}
	if own.Moment != nil && own.Pool != "" {
		state.Moment = own.Moment.UTC()
		return state
	}
	for id, storage := range storages {
		if other := StandbyOn(storage, v.Name); other.Moment != nil && other.Moment.After(state.Moment) {
			state.Node, state.Moment = id, other.Moment.UTC()
		}
	}
	return state
}
