package mover

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/api/equality"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/nodecapacity"
)

// leftoverPeriod is how often a copy that no order can be given for is looked at again.
const leftoverPeriod = 10 * time.Second

// order brings a node's orders in line with the moves, copies and standbys that concern it.
func (m *Mover) order(ctx context.Context, id string) error {
	seen := m.Storages.Get(id)
	if seen == nil {
		return nil
	}
	var orders []v1alpha1.TransferOrder
	for _, move := range m.moves.Indexed(id) {
		orders = append(orders, m.moveOrders(move, id)...)
	}
	for _, v := range m.Volumes.Indexed(RemoteKey) {
		if order := m.copyOrder(v, id); order.Source != "" || order.Target != nil {
			orders = append(orders, order)
		}
	}
	for _, left := range seen.Status.Transfers {
		if slices.ContainsFunc(orders, func(order v1alpha1.TransferOrder) bool { return order.ID == left.ID }) || left.Old == nil && left.New == nil {
			continue
		}
		if step := m.leftoverStep(id, left); step != "" {
			orders = append(orders, v1alpha1.TransferOrder{ID: left.ID, Step: step})
		}
		m.orderWork.AddAfter(id, leftoverPeriod)
	}
	slices.SortFunc(orders, func(a, b v1alpha1.TransferOrder) int { return cmp.Compare(a.ID, b.ID) })
	for i := range orders {
		orders[i].StorageUID = seen.UID
	}
	standbys := m.standbyOrders(seen)
	if equality.Semantic.DeepEqual(standbys, seen.Spec.Standbys) && equality.Semantic.DeepEqual(orders, seen.Spec.Transfers) {
		return nil
	}
	storage := seen.DeepCopy()
	storage.Spec.Transfers, storage.Spec.Standbys = orders, standbys
	_, err := m.client.NodeStorages.Update(ctx, storage) // The server ignores the trimmed status.
	return kube.IgnoreNotFound(err)
}

// moveOrders returns a node's part in a move.
func (m *Mover) moveOrders(move *v1alpha1.VolumeMove, id string) (orders []v1alpha1.TransferOrder) {
	status := move.Status
	if status.Ended() || move.Spec.Promote != nil {
		return nil
	}
	// Nothing is sent until everything has its room.
	roomy := !slices.ContainsFunc(status.Volumes, func(v v1alpha1.MovingVolume) bool { return !m.report(status.Node, v.Transfer).Open })
	for _, moving := range status.Volumes {
		v := m.Volumes.Get(moving.Name)
		order := v1alpha1.TransferOrder{ID: moving.Transfer, Move: move.UID, Step: m.step(status, moving, v, id)}
		if order.Step == v1alpha1.TransferRelease {
			order.Digest = moving.Digest
		}
		if order.Step != v1alpha1.TransferCopy && order.Step != v1alpha1.TransferSeal {
			orders = append(orders, order)
			continue
		}
		if v == nil || v.Spec.Move != move.UID || status.Outcome != "" {
			continue
		}
		if id == status.Node {
			d := model.VolumeOf(v).Destination(moving.Transfer, moving.Pool)
			order.PeerKey, order.Target = m.report(status.SourceNode, moving.Transfer).Key, &v1alpha1.TransferTarget{
				Volume: v.Name, SourceBytes: moving.SizeBytes, Epoch: moving.Epoch, Pool: moving.Pool, FSType: d.FSType, Encrypted: d.Encrypted, Limits: d.Limits,
				CopyOf: v.Spec.Source, Snapshot: d.Snapshot, DataBytes: d.DataBytes, Spread: v.Spec.Spread, ClaimNamespace: d.ClaimNamespace, ClaimName: d.ClaimName, Class: d.Class,
			}
		} else if roomy {
			m.introduce(&order, status.SourceNode, status.Node)
		}
		if id == status.SourceNode {
			order.Source, order.BytesPerSecond = v.Name, move.Spec.BytesPerSecond
		}
		orders = append(orders, order)
	}
	return orders
}

// introduce tells a sender where its target is, once that has been told the sender's key.
func (m *Mover) introduce(order *v1alpha1.TransferOrder, source, target string) {
	if report := m.report(target, order.ID); report.Open && report.PeerKey == m.report(source, order.ID).Key {
		order.PeerKey, order.PeerAddress = report.Key, report.Address
	}
}

// step says what a node is to do about one volume of a move.
func (m *Mover) step(status v1alpha1.VolumeMoveStatus, moving v1alpha1.MovingVolume, v *v1alpha1.Volume, id string) v1alpha1.TransferStep {
	switch {
	case status.Outcome == v1alpha1.MoveAborted:
		return v1alpha1.TransferUndo
	case moving.Switched && id == status.SourceNode && (m.doubt(v, status.Node) == "" || m.report(id, moving.Transfer).Done == v1alpha1.TransferRelease):
		return v1alpha1.TransferRelease
	case moving.Switched:
		return v1alpha1.TransferCommit
	// The Volume comes first, since only it says which copy is the volume if the move's object is lost.
	case status.Outcome == v1alpha1.MoveCommitted && id == status.Node && (v == nil || v.Spec.Epoch >= moving.Epoch):
		return v1alpha1.TransferCommit
	case status.Phase == v1alpha1.MoveCopying:
		return v1alpha1.TransferCopy
	}
	return v1alpha1.TransferSeal
}

// doubt says why a volume's old copy may be its only one, or is empty if that can be erased. The Volume is nil once it is deleted.
func (m *Mover) doubt(v *v1alpha1.Volume, node string) string {
	switch {
	case v != nil && v.Spec.Erase:
		return ""
	case v != nil && model.VolumeOf(v).State != model.VolumeReady:
		return fmt.Sprintf("volume %s is %s on node %s", v.Name, model.VolumeOf(v).State, node)
	}
	return m.silence(node)
}

// copyOrder returns a node's part in copying another's volume to a new claim. It has neither Source nor Target if there is none.
func (m *Mover) copyOrder(v *v1alpha1.Volume, id string) v1alpha1.TransferOrder {
	order := v1alpha1.TransferOrder{ID: model.TransferID(v.UID, v.Name), Step: v1alpha1.TransferCopy}
	if id == v.Spec.Node {
		order.Target = &v1alpha1.TransferTarget{Volume: v.Name}
	}
	if got := m.report(v.Spec.Node, order.ID); got.Done == v1alpha1.TransferCommit || got.New != nil && got.New.Role == string(model.Received) {
		order.Step = v1alpha1.TransferCommit
		return order
	}
	source := m.Volumes.Get(v.Spec.Source)
	if source == nil || source.Status.Phase != v1alpha1.VolumeReady || source.Status.Size == nil {
		order.Step, order.Reason = v1alpha1.TransferUndo, fmt.Sprintf("its source %q is gone", v.Spec.Source)
		return order
	}
	sent := m.report(source.Spec.Node, order.ID)
	if id == source.Spec.Node {
		order.Source = source.Name
		m.introduce(&order, source.Spec.Node, v.Spec.Node)
	}
	if order.Target == nil {
		return order
	}
	order.Target.SourceBytes, order.PeerKey, order.Reason = source.Status.Size.Value(), sent.Key, m.silence(source.Spec.Node)
	if sent.Retrying || sent.Failed {
		order.Reason = "node " + source.Spec.Node + ": " + sent.Reason
	}
	if sent.Failed && !sent.Cancelled {
		order.Step = v1alpha1.TransferUndo
	}
	return order
}

// tendCopies has both nodes of each copy look at their orders, and makes a cancellation on the sending node last.
func (m *Mover) tendCopies(ctx context.Context) (err error) {
	for _, v := range m.Volumes.Indexed(RemoteKey) {
		m.orderWork.Add(v.Spec.Node)
		source := m.Volumes.Get(v.Spec.Source)
		if source == nil {
			continue
		}
		if m.orderWork.Add(source.Spec.Node); m.report(source.Spec.Node, model.TransferID(v.UID, v.Name)).Cancelled {
			v = v.DeepCopy()
			v.Spec.Cancelled = true
			_, failed := m.client.Volumes.Update(ctx, v)
			err = errors.Join(err, kube.IgnoreNotFound(failed))
		}
	}
	return err
}

// leftoverStep decides about the copies of a transfer that has ended without their node, or whose
// record is lost. It goes by the Volume. If that does not say, they are left for an operator.
func (m *Mover) leftoverStep(id string, left v1alpha1.TransferStatus) v1alpha1.TransferStep {
	old, fresh := left.Old, left.New
	v := m.Volumes.Get(cmp.Or(old, fresh).Volume)
	switch {
	case old == nil && (fresh.Epoch == 0 || fresh.Role == string(model.Incoming)):
		return v1alpha1.TransferUndo
	case v == nil || v.Spec.Forgotten || model.TransferID(v.Spec.Move, v.Name) == left.ID || m.committing(id, left.ID):
		return ""
	case fresh != nil && v.Spec.Node == id && v.Spec.Epoch == fresh.Epoch && v.Spec.Pool == fresh.Pool && v.Status.Epoch < fresh.Epoch:
		return v1alpha1.TransferCommit
	case old == nil:
		return v1alpha1.TransferUndo
	// A Volume that is restored from a backup may know nothing of a move.
	case v.Spec.Node == id && v.Spec.Epoch == old.Epoch && old.Role == string(model.Sealed) && !m.elsewhere(id, v.Name):
		return v1alpha1.TransferUndo
	case v.Spec.Epoch > old.Epoch && v.Status.Epoch == v.Spec.Epoch && m.doubt(v, v.Spec.Node) == "" && old.Kept == "":
		return v1alpha1.TransferRelease
	}
	return ""
}

// committing says whether a transfer of a node is part of a move that is committed, and has not ended.
func (m *Mover) committing(id, transfer string) bool {
	return slices.ContainsFunc(m.moves.Indexed(id), func(move *v1alpha1.VolumeMove) bool {
		return move.Status.Outcome == v1alpha1.MoveCommitted && !move.Status.Ended() &&
			slices.ContainsFunc(move.Status.Volumes, func(v v1alpha1.MovingVolume) bool { return v.Transfer == transfer })
	})
}

// elsewhere says whether any other node has a volume of that name.
func (m *Mover) elsewhere(id, name string) bool {
	return slices.ContainsFunc(m.Storages.List(), func(other *v1alpha1.NodeStorage) bool { return other.Name != id && nodecapacity.Counted(other, name) })
}
