package moveplan

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/nodecapacity"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/model/podspec"
)

// standbyScore makes a node that has a standby the better one, however full it is.
const standbyScore = 1000

// party is what moves together.
type party struct {
	*Cluster
	move *v1alpha1.VolumeMove
	// away says that it goes to another node.
	away bool
	// volumes starts with the one that was named.
	volumes []*v1alpha1.Volume
	pods    []*corev1.Pod
	// claims has the bound claim of each volume, by the volume's name.
	claims map[string]*corev1.PersistentVolumeClaim
}

// Active says whether a pod has its volumes, or may yet get them.
func Active(pod *corev1.Pod) bool {
	return pod.Status.Phase != corev1.PodSucceeded && pod.Status.Phase != corev1.PodFailed
}

// gather finds a volume's pods, and if it goes away all that those pods need beside it.
func (c *Cluster) gather(move *v1alpha1.VolumeMove, first *v1alpha1.Volume, away bool) (*party, error) {
	p := &party{Cluster: c, move: move, away: away, volumes: []*v1alpha1.Volume{first}, claims: map[string]*corev1.PersistentVolumeClaim{}}
	for _, claim := range c.Claims {
		if v := c.volumeOf(claim); v != nil {
			p.claims[v.Name] = claim
		}
	}
	if silence := nodecapacity.Silence(c.Storages[first.Spec.Node]); silence != "" {
		return nil, fmt.Errorf("%s cannot move from node %q: %s", Describe(first), first.Spec.Node, silence)
	}
	for i := 0; i < len(p.volumes); i++ {
		v := p.volumes[i]
		if err := p.checkVolume(v); err != nil {
			return nil, err
		}
		for _, pod := range p.users(p.claims[v.Name]) {
			if err := p.addPod(pod); err != nil {
				return nil, err
			}
		}
		// Claims that were made for one pod stay together while it is not there.
		for _, name := range slices.Sorted(maps.Keys(p.claims)) {
			if other := c.Volumes[name]; away && v.Spec.Group != nil && other.Spec.Group != nil && other.Spec.Group.ID == v.Spec.Group.ID && p.claims[v.Name] != nil {
				p.addVolume(other)
			}
		}
	}
	return p, nil
}

func (p *party) users(claim *corev1.PersistentVolumeClaim) (pods []*corev1.Pod) {
	for _, pod := range p.Pods {
		if claim != nil && pod.Namespace == claim.Namespace && Active(pod) && slices.Contains(podspec.ClaimNames(pod), claim.Name) {
			pods = append(pods, pod)
		}
	}
	return pods
}

// Ephemeral says whether a claim is deleted with its pod.
func Ephemeral(claim *corev1.PersistentVolumeClaim) bool {
	owner := metav1.GetControllerOf(claim)
	return owner != nil && owner.Kind == "Pod"
}

func (p *party) addVolume(v *v1alpha1.Volume) {
	if v != nil && v.Spec.Node == p.volumes[0].Spec.Node && !Ephemeral(p.claims[v.Name]) && !slices.Contains(p.volumes, v) {
		p.volumes = append(p.volumes, v)
	}
}

func (p *party) addPod(pod *corev1.Pod) error {
	if slices.Contains(p.pods, pod) {
		return nil
	}
	if metav1.GetControllerOf(pod) == nil && pod.Spec.NodeName != "" && pod.DeletionTimestamp == nil && !p.move.Spec.Force {
		return fmt.Errorf("pod %s/%s has no controller to make it again: stop it first, or give --force to have it deleted", pod.Namespace, pod.Name)
	}
	p.pods = append(p.pods, pod)
	for _, name := range podspec.ClaimNames(pod) {
		if p.away {
			p.addVolume(p.volumeOf(p.Claims[pod.Namespace+"/"+name]))
		}
	}
	return nil
}

// checkVolume says why a volume cannot move at present.
func (p *party) checkVolume(v *v1alpha1.Volume) error {
	claim, found := p.claims[v.Name], model.VolumeOf(v)
	switch other := p.Moving(v.Name); {
	case other != nil && other.UID != p.move.UID:
		return fmt.Errorf("%s is moving already, by VolumeMove %s", Describe(v), other.Name)
	case claim != nil && Ephemeral(claim):
		return fmt.Errorf("%s %w", Describe(v), ErrEphemeral)
	case claim != nil && claim.DeletionTimestamp != nil, slices.ContainsFunc(p.persistent(v), func(name string) bool { return p.Persistent[name].DeletionTimestamp != nil }):
		return fmt.Errorf("%s is being deleted", Describe(v))
	case found.State != model.VolumeReady && found.Reason != "":
		return fmt.Errorf("%s is %s: %s", Describe(v), found.State, found.Reason)
	case found.State != model.VolumeReady:
		return fmt.Errorf("%s is %s", Describe(v), found.State)
	case !v.Spec.Published || v.Spec.GrowBytes != 0:
		return fmt.Errorf("%s is still being made or grown; try again in a moment", Describe(v))
	}
	return nil
}

// persistent returns the names of a volume's PersistentVolumes.
func (p *party) persistent(v *v1alpha1.Volume) (names []string) {
	for name, pv := range p.Persistent {
		if handle(pv) == v.Name {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}

// moving gives the pool that was asked for to whatever is in the same one as the volume that was named.
func (p *party) moving(v *v1alpha1.Volume) v1alpha1.MovingVolume {
	moving := v1alpha1.MovingVolume{
		Name: v.Name, Snapshot: v.Spec.Snapshot != nil, SizeBytes: model.VolumeOf(v).SizeBytes, Pool: v.Spec.Pool, Epoch: v.Spec.Epoch + 1,
		Transfer: model.TransferID(p.move.UID, v.Name), PersistentVolumes: p.persistent(v),
	}
	if claim := p.claims[v.Name]; claim != nil {
		moving.ClaimNamespace, moving.ClaimName, moving.ClaimUID = claim.Namespace, claim.Name, claim.UID
	}
	if v.Spec.Pool == p.volumes[0].Spec.Pool {
		moving.Pool = cmp.Or(p.move.Spec.Pool, v.Spec.Pool)
	}
	return moving
}

// to plans the move to one node, and scores what that has left.
func (p *party) to(id string) (status v1alpha1.VolumeMoveStatus, score int, _ error) {
	if silence := nodecapacity.Silence(p.Storages[id]); silence != "" {
		return status, 0, errors.New(silence)
	}
	if err := p.checkPods(id); err != nil {
		return status, 0, err
	}
	status = v1alpha1.VolumeMoveStatus{Phase: v1alpha1.MoveCopying, SourceNode: p.volumes[0].Spec.Node, Node: id, Pods: Named(p.pods)}
	var request placement.Request
	for _, v := range p.volumes {
		moving := p.moving(v)
		if status.Volumes = append(status.Volumes, moving); p.lends(id, moving) {
			status.Notes = append(status.Notes, Describe(v)+" has its standby there, so only the difference is sent")
			score += standbyScore
			continue
		}
		request.Claims = append(request.Claims, demand(v, moving))
		if v.Spec.Spread != "" {
			request.Apart = append(request.Apart, placement.Apart{Group: v.Spec.Spread, ClaimName: v.Spec.ClaimName, Pool: moving.Pool})
		}
	}
	capacity := p.capacity(id, p.move.UID)
	if pool, _ := capacity.Pool(status.Volumes[0].Pool); pool.Kind == placement.Whole && status.Volumes[0].Snapshot {
		return status, 0, fmt.Errorf("pool %q gives whole disks, which hold no snapshots", pool.Name)
	}
	plan, err := placement.Fit(capacity, request)
	if err != nil {
		return status, 0, err
	}
	p.addSnapshots(&status, plan.Left)
	for _, pod := range p.pods {
		if p.away && len(pod.Spec.ResourceClaims) > 0 {
			status.Notes = append(status.Notes, fmt.Sprintf("pod %s/%s has ResourceClaims, which do not move, and which the node is not checked for", pod.Namespace, pod.Name))
		}
	}
	return status, score + plan.Score, nil
}

// addSnapshots takes along those that fit, and says why each of the others stays.
func (p *party) addSnapshots(status *v1alpha1.VolumeMoveStatus, left placement.Node) {
	for _, name := range slices.Sorted(maps.Keys(p.Volumes)) {
		v := p.Volumes[name]
		if v.Spec.Snapshot == nil || v.Spec.Node != status.SourceNode || !nodecapacity.Holds(v) ||
			!slices.ContainsFunc(p.volumes, func(source *v1alpha1.Volume) bool { return source.Name == v.Spec.Source }) {
			continue
		}
		moving := p.moving(v)
		if !p.away && moving.Pool == v.Spec.Pool {
			continue
		}
		plan, err := placement.Fit(left, placement.Request{Claims: []placement.Demand{demand(v, moving)}})
		if pool, _ := left.Pool(moving.Pool); pool.Kind == placement.Whole {
			err = fmt.Errorf("pool %q gives whole disks", pool.Name)
		}
		if err = cmp.Or(p.checkVolume(v), err); err != nil {
			status.Notes = append(status.Notes, fmt.Sprintf("%s stays in pool %q on node %q: %v", Describe(v), v.Spec.Pool, v.Spec.Node, err))
			continue
		}
		status.Volumes, left = append(status.Volumes, moving), plan.Left
	}
}

// Named returns the pods as a move's status lists them.
func Named(pods []*corev1.Pod) (named []v1alpha1.MovingPod) {
	for _, pod := range pods {
		named = append(named, v1alpha1.MovingPod{Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID})
	}
	return named
}

// Recheck says why a move that has copied its volumes must not evict their pods after all.
func (c *Cluster) Recheck(move *v1alpha1.VolumeMove) error {
	status := move.Status
	first, err := c.Subject(v1alpha1.VolumeMoveSpec{Volume: status.Volumes[0].Name})
	if err != nil {
		return err
	}
	p, err := c.gather(move, first, status.Node != status.SourceNode)
	if err != nil {
		return err
	}
	for _, v := range p.volumes {
		i := slices.IndexFunc(status.Volumes, func(moving v1alpha1.MovingVolume) bool { return moving.Name == v.Name })
		if i < 0 {
			return fmt.Errorf("a pod has come to need %s too, which is not part of the move", Describe(v))
		}
		if was, now := status.Volumes[i], p.moving(v); was.ClaimUID != now.ClaimUID || !slices.Equal(was.PersistentVolumes, now.PersistentVolumes) {
			return fmt.Errorf("volume %s has been given to another claim or PersistentVolume since the move began", v.Name)
		}
	}
	if err := p.checkPods(status.Node); err != nil {
		return fmt.Errorf("node %q: %w", status.Node, err)
	}
	return nil
}
