package mover

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/utils/ptr"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/cluster/inspect"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/moveplan"
	"berth.io/berth/internal/model/nodecapacity"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/model/podspec"
)

const (
	// placeKey stands in standbyWork for placing all standbys. No volume's name has a slash.
	placeKey = "place/"
	// placeDelay lets a pod's claims be placed together. A standby that has a Problem is tried again after replaceDelay if a node has changed, and
	// all are looked at every placePeriod, since no cache tells of a pod that names its own node.
	placeDelay   = 500 * time.Millisecond
	replaceDelay = 5 * time.Second
	placePeriod  = 10 * time.Minute
)

// StandbyKey is the index key of the Volumes whose standbys are on a node. With no node, it is that of those which have a Problem.
func StandbyKey(node string) string { return "standby/" + node }

// StandbyKeys returns a Volume's.
func StandbyKeys(v *v1alpha1.Volume) (keys []string) {
	if s := v.Spec.Standby; s != nil && s.Node != "" {
		keys = append(keys, StandbyKey(s.Node))
	}
	if s := v.Spec.Standby; s != nil && s.Problem != "" {
		keys = append(keys, StandbyKey(""))
	}
	return keys
}

// ClaimChanged follows each change of the caches of claims, PersistentVolumes and StorageClasses, with a Volume that it may concern.
func (m *Mover) ClaimChanged(volume string) { m.standbyWork.Add(volume) }

// PodCreated is told of a new pod, and of a way to find its claims' Volumes. It may need those whose standbys are apart.
func (m *Mover) PodCreated(pod *corev1.Pod, volumeOf func(claim string) *v1alpha1.Volume) {
	sets := map[string]bool{}
	for _, name := range podspec.ClaimNames(pod) {
		if v := volumeOf(name); v != nil && v.Spec.Standby != nil {
			sets[v.Spec.Standby.Set] = true
		}
	}
	if len(sets) > 1 {
		m.standbyWork.AddAfter(placeKey, placeDelay)
	}
}

func (m *Mover) standbyVolumeChanged(old, current *v1alpha1.Volume) {
	for _, v := range []*v1alpha1.Volume{old, current} {
		if v != nil && v.Spec.Standby != nil {
			m.orderWork.Add(v.Spec.Node)
			m.orderWork.Add(v.Spec.Standby.Node)
		}
	}
	m.standbyWork.Add(kube.Either(old, current).Name)
}

func (m *Mover) standbyStorageChanged(old, current *v1alpha1.NodeStorage) {
	if old == nil || current == nil || nodecapacity.Silence(old) != nodecapacity.Silence(current) ||
		!equality.Semantic.DeepEqual(old.Status.Pools, current.Status.Pools) || len(old.Status.Transfers) != len(current.Status.Transfers) {
		m.standbyWork.AddAfter(StandbyKey(""), replaceDelay)
	}
	ordered := old == nil || current == nil || nodecapacity.Silence(old) != nodecapacity.Silence(current) || !equality.Semantic.DeepEqual(old.Spec.Standbys, current.Spec.Standbys)
	for _, pair := range [][2]*v1alpha1.NodeStorage{{old, current}, {current, old}} {
		storage, other := pair[0], pair[1]
		if storage == nil {
			continue
		}
		for i := 0; ordered && i < len(storage.Spec.Standbys); i++ {
			m.orderWork.Add(storage.Name)
			m.standbyWork.Add(storage.Spec.Standbys[i].Volume)
		}
		for _, status := range storage.Status.Standbys {
			if ordered || !equality.Semantic.DeepEqual(status, moveplan.StandbyReport(other, status.ID)) {
				m.orderWork.Add(storage.Name)
				m.standbyWork.Add(status.Volume)
			}
		}
	}
}

// wish is what a volume's claim or class asks for.
type wish struct {
	// claim is nil if that is not known, and then nothing changes.
	claim    *corev1.PersistentVolumeClaim
	interval time.Duration
	invalid  error
}

func (m *Mover) wish(v *v1alpha1.Volume) (w wish) {
	for _, pv := range m.Persistent.Indexed(v.Name) {
		if ref := pv.Spec.ClaimRef; inspect.Bound(pv) {
			if claim := m.Claims.Get(ref.Namespace + "/" + ref.Name); claim != nil && claim.UID == ref.UID {
				w.claim = claim
			}
		}
	}
	if w.claim == nil {
		return w
	}
	className := ptr.Deref(w.claim.Spec.StorageClassName, "")
	value, annotated := w.claim.Annotations[v1alpha1.StandbyAnnotation]
	switch class := m.Classes.Get(className); {
	case annotated:
		w.interval, w.invalid = placement.ParseStandby("the annotation "+v1alpha1.StandbyAnnotation, value)
	case class == nil && className != "":
		return wish{}
	case class != nil && !moveplan.Ephemeral(w.claim):
		w.interval, w.invalid = placement.ParseStandby(fmt.Sprintf("the parameter %q", v1alpha1.StandbyParameter), cmp.Or(class.Parameters[v1alpha1.StandbyParameter], v1alpha1.StandbyOff))
	}
	switch {
	case w.interval == 0:
	case v.Spec.FSType == "":
		w.interval, w.invalid = 0, errors.New("a raw block volume cannot be frozen, so it can have no standby")
	case moveplan.Ephemeral(w.claim):
		w.interval, w.invalid = 0, errors.New("the claim is deleted with its pod, so it can have no standby")
	}
	return w
}

// sound says whether a volume is known to be whole on its node, so that no standby is its last copy.
func (m *Mover) sound(v *v1alpha1.Volume) bool {
	return v.Spec.Move == "" && v.Status.Epoch == v.Spec.Epoch && m.doubt(v, v.Spec.Node) == ""
}

// unwanted says whether all the standbys of a volume are to be erased.
func (m *Mover) unwanted(v *v1alpha1.Volume) bool {
	s := v.Spec.Standby
	return v.Spec.Erase || s != nil && s.IntervalSeconds == 0 && s.Invalid == "" && m.sound(v)
}

// tendStandby keeps a Volume's standby in line with its claim.
func (m *Mover) tendStandby(ctx context.Context, name string) error {
	if name == placeKey || name == StandbyKey("") && len(m.Volumes.Indexed(name)) > 0 {
		return m.placeStandbys(ctx)
	}
	v := m.Volumes.Get(name)
	if v == nil || !v.Spec.Published || v.Spec.Snapshot != nil {
		return nil
	}
	s, w := ptr.Deref(v.Spec.Standby, v1alpha1.VolumeStandby{}), m.wish(v)
	switch {
	case w.claim == nil:
	case w.invalid != nil:
		s.Invalid = w.invalid.Error()
	default:
		s.IntervalSeconds, s.Invalid = int64(w.interval/time.Second), ""
	}
	if v.Spec.Standby == nil && (s == v1alpha1.VolumeStandby{} || v.Spec.Erase) {
		return nil
	}
	// The order to erase is the lasting record, so the Volume lets go only once that is stored.
	pending := false
	for _, storage := range m.Storages.List() {
		if storage.Name == s.Node && !moveplan.Erasing(storage, s.ID) || moveplan.StandbyOn(storage, v.Name).ID != "" {
			pending = true
			m.orderWork.Add(storage.Name)
		}
	}
	if m.orderWork.Add(v.Spec.Node); moveplan.Erasing(m.Storages.Get(s.Node), s.ID) {
		s = v1alpha1.VolumeStandby{IntervalSeconds: s.IntervalSeconds, Invalid: s.Invalid, Set: s.Set}
	}
	next := v.DeepCopy()
	if next.Spec.Standby = &s; m.unwanted(next) && !pending {
		next.Spec.Standby = nil
	}
	if !equality.Semantic.DeepEqual(next.Spec, v.Spec) {
		_, err := m.client.Volumes.Update(ctx, next)
		if err == nil && w.invalid != nil && (v.Spec.Standby == nil || v.Spec.Standby.Invalid != s.Invalid) {
			m.events.Event(w.claim, corev1.EventTypeWarning, "StandbyInvalid", s.Invalid)
		}
		return kube.IgnoreNotFound(err)
	}
	if moveplan.Placeable(v) && s.Problem == "" && !moveplan.StandbyPlaced(&s, m.Storages.Get(s.Node)) {
		m.standbyWork.AddAfter(placeKey, placeDelay)
	} else if moveplan.Placeable(v) {
		m.standbyWork.AddAfter(placeKey, placePeriod)
	}
	return nil
}

func (m *Mover) placeStandbys(ctx context.Context) (failures error) {
	m.planning.Lock()
	defer m.planning.Unlock()
	cluster, err := inspect.ForMoves(ctx, m.client)
	if err != nil {
		return err
	}
	// An ID is the key of a standby's hashes, which its tenant must not guess.
	for _, v := range cluster.PlaceStandbys(func() string { return model.TransferID("", rand.Text()) }) {
		seen := m.Volumes.Get(v.Name)
		_, err := m.client.Volumes.Update(ctx, v)
		failures = errors.Join(failures, kube.IgnoreNotFound(err))
		news := seen == nil || seen.Spec.Standby == nil || seen.Spec.Standby.Problem == ""
		if claim := m.wish(v).claim; err == nil && claim != nil && news && v.Spec.Standby.Problem != "" {
			m.events.Event(claim, corev1.EventTypeWarning, "StandbyUnplaced", "its standby has no place: "+v.Spec.Standby.Problem)
		}
	}
	if len(m.Volumes.Indexed(StandbyKey(""))) > 0 {
		m.standbyWork.AddAfter(StandbyKey(""), time.Minute)
	}
	return failures
}

// standbyOrders returns a node's part in all standbys.
func (m *Mover) standbyOrders(storage *v1alpha1.NodeStorage) (orders []v1alpha1.StandbyOrder) {
	add := func(order v1alpha1.StandbyOrder) {
		if order.Step != "" && !slices.ContainsFunc(orders, func(other v1alpha1.StandbyOrder) bool { return other.ID == order.ID }) {
			order.StorageUID = storage.UID
			orders = append(orders, order)
		}
	}
	for _, order := range storage.Spec.Standbys {
		v := m.Volumes.Get(order.Volume)
		named := v != nil && v.Spec.Standby != nil && v.Spec.Standby.ID == order.ID
		if moveplan.Erasing(storage, order.ID) && (named || !moveplan.StandbyReport(storage, order.ID).Erased) {
			add(order)
		}
	}
	for _, v := range m.Volumes.Indexed(StandbyKey(storage.Name)) {
		add(m.keepOrder(v))
	}
	for _, left := range storage.Status.Standbys {
		if v := m.Volumes.Get(left.Volume); v != nil && left.Records > 0 && m.superseded(v, storage.Name, left.ID) {
			add(v1alpha1.StandbyOrder{ID: left.ID, Step: v1alpha1.StandbyErase, Volume: v.Name})
		}
	}
	for _, v := range m.Volumes.Indexed(storage.Name) {
		add(m.sendOrder(v))
	}
	slices.SortFunc(orders, func(a, b v1alpha1.StandbyOrder) int { return cmp.Compare(a.ID, b.ID) })
	return orders
}

// superseded says whether a standby that its Volume does not name can be erased.
func (m *Mover) superseded(v *v1alpha1.Volume, node, id string) bool {
	switch s := v.Spec.Standby; {
	case m.unwanted(v):
		return true
	case !m.sound(v) || s != nil && s.ID == id:
		return false
	case s == nil:
		w := m.wish(v)
		return w.claim != nil && w.interval == 0 && w.invalid == nil
	default:
		own := moveplan.StandbyReport(m.Storages.Get(s.Node), s.ID)
		return node == v.Spec.Node || own.Moment != nil && own.Pool != "" && !own.Damaged && m.silence(s.Node) == ""
	}
}

// taken says whether a move or a promotion is bringing a volume to its standby's node.
func (m *Mover) taken(v *v1alpha1.Volume) bool {
	node := v.Spec.Standby.Node
	return node == v.Spec.Node || slices.ContainsFunc(m.moves.Indexed(node), func(move *v1alpha1.VolumeMove) bool {
		return move.UID == v.Spec.Move && move.Status.Node == node
	})
}

// keepOrder has no Step if the standby's node has nothing to do.
func (m *Mover) keepOrder(v *v1alpha1.Volume) v1alpha1.StandbyOrder {
	s := v.Spec.Standby
	order := v1alpha1.StandbyOrder{ID: s.ID, Volume: v.Name}
	switch {
	case m.unwanted(v), s.Node == v.Spec.Node && m.sound(v):
		order.Step = v1alpha1.StandbyErase
	case s.Promoted:
		order.Step, order.Target = v1alpha1.StandbyPromote, new(model.StandbyTarget(v, s.Pool))
	case !m.taken(v) && !v.Spec.Forgotten && s.IntervalSeconds > 0:
		order.Step, order.Target = v1alpha1.StandbyKeep, new(model.StandbyTarget(v, s.Pool))
		order.IntervalSeconds, order.JournalPool = s.IntervalSeconds, s.JournalPool
		order.PeerKey = moveplan.StandbyReport(m.Storages.Get(v.Spec.Node), s.ID).Key
	}
	return order
}

// sendOrder has no Step if the volume's node has nothing to do. A standby that has no place gets one too, so that the node's metrics tell of it.
func (m *Mover) sendOrder(v *v1alpha1.Volume) (order v1alpha1.StandbyOrder) {
	s := v.Spec.Standby
	if s == nil || !nodecapacity.Holds(v) || s.IntervalSeconds == 0 && s.Invalid == "" || m.taken(v) {
		return order
	}
	order = v1alpha1.StandbyOrder{
		ID: s.ID, Step: v1alpha1.StandbySend, Volume: v.Name, IntervalSeconds: s.IntervalSeconds, Set: s.Set + "/" + s.Node, Problem: cmp.Or(s.Invalid, s.Problem),
	}
	if s.ID == "" {
		order.ID, order.Set = model.TransferID(v.UID, "standby"), v.Name
	}
	own, kept := moveplan.StandbyReport(m.Storages.Get(v.Spec.Node), s.ID), moveplan.StandbyReport(m.Storages.Get(s.Node), s.ID)
	if kept.Refused {
		order.Set = v.Name // The others of its set do not wait for one that has no room.
	}
	if kept.Address != "" && kept.PeerKey == own.Key {
		order.PeerKey, order.PeerAddress = kept.Key, kept.Address
	}
	return order
}
