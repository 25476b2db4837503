package admin

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/cluster/inspect"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/moveplan"
	"berth.io/berth/internal/model/nodecapacity"
)

// Evacuation moves everything off one node.
type Evacuation struct {
	// ID is the node's.
	ID string
	// Moves are those that it will make, as far as can be foreseen.
	Moves []*v1alpha1.VolumeMove
	// Running are the node's moves that are under way already.
	Running []*v1alpha1.VolumeMove

	client   *kube.Client
	name     string
	template v1alpha1.VolumeMoveSpec
}

// PlanEvacuation finds a place for all that a node holds, by moves like the template. It changes
// nothing, and fails with ErrUnknownNode or ErrRefused, among other errors.
func PlanEvacuation(ctx context.Context, client *kube.Client, node string, template v1alpha1.VolumeMoveSpec) (*Evacuation, error) {
	cluster, err := inspect.ForMoves(ctx, client)
	if err != nil {
		return nil, err
	}
	e := &Evacuation{ID: cluster.NodeID(node), client: client, template: template}
	switch {
	case cluster.Storages[e.ID] == nil || cluster.Node(e.ID) == nil:
		return nil, fmt.Errorf("%q: %w", node, ErrUnknownNode)
	case nodecapacity.Silence(cluster.Storages[e.ID]) != "":
		return nil, fmt.Errorf("node %q: %s, so %w", e.ID, nodecapacity.Silence(cluster.Storages[e.ID]), ErrRefused)
	case template.Node != "" && cluster.NodeID(template.Node) == e.ID:
		return nil, fmt.Errorf("node %q cannot be evacuated to itself; %w", e.ID, ErrRefused)
	}
	e.name = cluster.Node(e.ID).Name
	if e.Moves, e.Running, err = e.plan(cluster); err != nil {
		return nil, fmt.Errorf("%w\n%w", err, ErrRefused)
	}
	return e, nil
}

func (e *Evacuation) plan(cluster *moveplan.Cluster) (planned, running []*v1alpha1.VolumeMove, err error) {
	var volumes []*v1alpha1.Volume
	for _, v := range cluster.Volumes {
		if v.Spec.Node == e.ID {
			volumes = append(volumes, v)
		}
	}
	planned, err = cluster.PlanAll(volumes, e.template)
	return planned, movesFrom(cluster, e.ID), err
}

func movesFrom(cluster *moveplan.Cluster, id string) (running []*v1alpha1.VolumeMove) {
	for _, move := range cluster.Moves {
		if !move.Status.Ended() && move.Status.SourceNode == id {
			running = append(running, move)
		}
	}
	return running
}

// MovesFrom returns the moves of a node's volumes that have not ended. It fails with ErrUnknownNode, among other errors.
func MovesFrom(ctx context.Context, client *kube.Client, node string) ([]*v1alpha1.VolumeMove, error) {
	cluster, err := inspect.ForMoves(ctx, client)
	if err != nil {
		return nil, err
	}
	id := cluster.NodeID(node)
	if cluster.Storages[id] == nil {
		return nil, fmt.Errorf("%q: %w", node, ErrUnknownNode)
	}
	return movesFrom(cluster, id), nil
}

// Run cordons the node, makes the moves, and returns nil once the node holds no data. It can be run again if it is interrupted.
func (e *Evacuation) Run(ctx context.Context, progress func([]*v1alpha1.VolumeMove), waiting func(string)) error {
	node, err := e.client.Nodes.Get(ctx, e.name)
	if err == nil {
		err = e.client.Nodes.Patch(ctx, node, map[string]any{"spec": map[string]any{"unschedulable": true}})
	}
	if err != nil {
		return fmt.Errorf("cordon node %q: %w", e.name, err)
	}
	// Each round limits the very moves that it follows, so that it sees any of them fail.
	round := func(cluster *moveplan.Cluster) (planned, running []*v1alpha1.VolumeMove, err error) {
		planned, running, err = e.plan(cluster)
		for _, move := range running {
			err = errors.Join(err, LimitMove(ctx, e.client, move, e.template.BytesPerSecond))
		}
		return planned, running, err
	}
	if err := MoveAll(ctx, e.client, round, progress); err != nil {
		return err
	}
	if err := e.evictStandbys(ctx); err != nil {
		return err
	}
	// The node's report is a moment behind its last move.
	for patience := time.Now().Add(reportPatience); ; {
		held, erasing, err := e.remains(ctx)
		switch {
		case err != nil:
			return err
		case erasing != "":
			waiting(erasing)
			patience = time.Now().Add(reportPatience)
		case len(held) == 0:
			return nil
		case time.Now().After(patience):
			return fmt.Errorf("node %q still holds data:\n  %s", e.ID, strings.Join(held, "\n  "))
		}
		if err := async.Sleep(ctx, reportPoll); err != nil {
			return err
		}
	}
}

// remains says what a node still holds, and what it is erasing by itself.
func (e *Evacuation) remains(ctx context.Context) (held []string, erasing string, _ error) {
	storage, err1 := e.client.NodeStorages.Get(ctx, e.ID)
	volumes, err2 := e.client.Volumes.Where(v1alpha1.VolumeNodeField, e.ID).List(ctx)
	if err := errors.Join(err1, err2); err != nil {
		return nil, "", err
	}
	if silence := nodecapacity.Silence(storage); silence != "" {
		return nil, "", fmt.Errorf("node %q may still hold data: %s", e.ID, silence)
	}
	for _, v := range volumes {
		if nodecapacity.Counted(storage, v.Name) || nodecapacity.Holds(v) {
			held = append(held, moveplan.Describe(v)+", which is deleted with its pod, or is new")
		}
	}
	for _, o := range storage.Status.Orphans {
		held = append(held, "volume "+o.Name+", which has no Volume: see berth check")
	}
	for _, t := range storage.Status.Transfers {
		for _, left := range copiesOf(t) {
			held = append(held, fmt.Sprintf("%s, a move's copy of volume %s: see berth check", left.Name, left.Volume))
		}
	}
	standbys, erasing, err := e.standbysLeft(ctx, storage)
	if err != nil {
		return nil, "", err
	}
	held = append(held, standbys...)
	if count := nodecapacity.VolumeCount(storage); count > 0 && len(held) == 0 {
		held = append(held, units.Count(count, "volume")+" by its own report")
	}
	for _, d := range storage.Status.Disks {
		switch state := model.DiskState(d.State); {
		case state == model.DiskWiping:
			erasing = "waiting for its disks to be zeroed"
		case d.Door != "" && d.Volume == "", state == model.DiskKept, state == model.DiskSetAside:
			held = append(held, fmt.Sprintf("disk %s, which is %s: %s", d.Path, d.State, d.Reason))
		}
	}
	for _, p := range storage.Status.Pools {
		if p.Wiping > 0 && p.Problem == "" {
			erasing = "waiting for its disks to be zeroed"
		}
	}
	return held, erasing, nil
}

func copiesOf(t v1alpha1.TransferStatus) []*v1alpha1.TransferCopyStatus {
	return slices.DeleteFunc([]*v1alpha1.TransferCopyStatus{t.Old, t.New}, func(c *v1alpha1.TransferCopyStatus) bool { return c == nil })
}
