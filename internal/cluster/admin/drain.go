package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/cluster/inspect"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/moveplan"
	"berth.io/berth/internal/model/nodecapacity"
)

// DiskDrain empties one disk of a node. A whole disk's volume, and those of file pools, leave by VolumeMoves within that node.
type DiskDrain struct {
	// FilePools are those that lie on the disk.
	FilePools []string
	// Moves are those that it will make, as far as can be foreseen.
	Moves []*v1alpha1.VolumeMove

	client   *kube.Client
	disk     inspect.Disk
	template v1alpha1.VolumeMoveSpec
}

// NewDiskDrain returns the drain of a disk, by moves like the template. It changes nothing.
func NewDiskDrain(ctx context.Context, client *kube.Client, disk inspect.Disk, template v1alpha1.VolumeMoveSpec) (*DiskDrain, error) {
	storage, err := client.NodeStorages.Get(ctx, disk.Node)
	if err != nil {
		return nil, err
	}
	template.Node = disk.Node
	d := &DiskDrain{client: client, disk: disk, template: template}
	for _, p := range nodecapacity.Capacity(storage, nil).Pools {
		if slices.Contains(strings.Fields(p.Beneath), disk.ID) {
			d.FilePools = append(d.FilePools, p.Name)
		}
	}
	return d, nil
}

// ByMoves says whether volumes must move. Otherwise the node does all of the drain.
func (d *DiskDrain) ByMoves() bool { return d.disk.Volume != "" || len(d.FilePools) > 0 }

// Plan finds a place for all that is on the disk, and chooses the pool if none was named. It changes
// nothing, and fails with model.ErrRefused, among other errors.
func (d *DiskDrain) Plan(ctx context.Context) error {
	cluster, err := inspect.ForMoves(ctx, d.client)
	if err != nil {
		return err
	}
	if cluster.Storages[d.disk.Node] == nil {
		return fmt.Errorf("%q: %w", d.disk.Node, ErrUnknownNode)
	}
	standbys := cluster.Storages[d.disk.Node].Status.Standbys
	switch i := slices.IndexFunc(standbys, func(s v1alpha1.StandbyStatus) bool {
		return d.disk.Volume == model.StandbyName(s.ID) || slices.Contains(d.FilePools, s.Pool) || slices.Contains(d.FilePools, s.JournalPool)
	}); {
	case i >= 0:
		err = fmt.Errorf("it holds the standby of volume %s, which moves only to another node: run berth evacuate, or turn that standby off for now", standbys[i].Volume)
	case d.disk.Volume != "" && cluster.Volumes[d.disk.Volume] == nil && d.disk.State != string(model.DiskDraining):
		err = fmt.Errorf("it holds %s, which has no Volume; see berth check", d.disk.Volume)
	case slices.Contains(d.FilePools, d.template.Pool):
		err = fmt.Errorf("pool %q is on that disk too", d.template.Pool)
	case d.template.Pool == "" && len(d.FilePools) > 0 && len(d.volumes(cluster)) > 0:
		d.template.Pool, err = d.choosePool(cluster)
	}
	if err == nil {
		d.Moves, _, err = d.plan(cluster)
	}
	if err != nil {
		return fmt.Errorf("%s %w: %w", d.disk, model.ErrRefused, err)
	}
	return nil
}

func (d *DiskDrain) choosePool(cluster *moveplan.Cluster) (string, error) {
	if running := d.running(cluster); len(running) > 0 && running[0].Spec.Pool != "" {
		return running[0].Spec.Pool, nil
	}
	var fitting []string
	var refusals error
	for _, p := range cluster.Storages[d.disk.Node].Status.Pools {
		if slices.Contains(d.FilePools, p.Name) {
			continue
		}
		trial := *d
		trial.template.Pool = p.Name
		if _, _, err := trial.plan(cluster); err != nil {
			refusals = errors.Join(refusals, err)
		} else {
			fitting = append(fitting, p.Name)
		}
	}
	switch len(fitting) {
	case 0:
		return "", errors.Join(errors.New("no other pool of its node takes its volumes"), refusals)
	case 1:
		return fitting[0], nil
	}
	return "", fmt.Errorf("its volumes fit several pools, so give --pool: %s", strings.Join(fitting, ", "))
}

func (d *DiskDrain) volumes(cluster *moveplan.Cluster) (on []*v1alpha1.Volume) {
	for _, v := range cluster.Volumes {
		if v.Spec.Node == d.disk.Node && (d.disk.Volume != "" && v.Status.Disk == d.disk.ID || slices.Contains(d.FilePools, v.Spec.Pool)) {
			on = append(on, v)
		}
	}
	return on
}

// running returns the moves that are taking volumes off the disk.
func (d *DiskDrain) running(cluster *moveplan.Cluster) (moves []*v1alpha1.VolumeMove) {
	for _, v := range d.volumes(cluster) {
		if move := cluster.Moving(v.Name); move != nil && !slices.Contains(moves, move) {
			moves = append(moves, move)
		}
	}
	return moves
}

func (d *DiskDrain) plan(cluster *moveplan.Cluster) (planned, running []*v1alpha1.VolumeMove, err error) {
	// A volume may stay in its pool only if its disk is draining, as this one is about to be.
	storage := cluster.Storages[d.disk.Node].DeepCopy()
	if storage == nil {
		return nil, nil, fmt.Errorf("%q: %w", d.disk.Node, ErrUnknownNode)
	}
	for i, disk := range storage.Status.Disks {
		if disk.ID == d.disk.ID && disk.State == string(model.DiskHeld) {
			storage.Status.Disks[i].State = string(model.DiskDraining)
		}
	}
	cluster.Storages[d.disk.Node] = storage
	volumes := d.volumes(cluster)
	planned, err = cluster.PlanAll(volumes, d.template)
	for _, v := range volumes {
		if _, why := cluster.Plan(&v1alpha1.VolumeMove{Spec: cluster.SpecFor(v, d.template)}); errors.Is(why, moveplan.ErrEphemeral) {
			err = errors.Join(err, fmt.Errorf("%w; delete that pod first", why))
		}
	}
	return planned, d.running(cluster), err
}

// Run marks the disk and makes the moves. It returns nil once the node says that a whole disk can be
// pulled, or that no volume's file is on the disk. It can be run again if it is interrupted.
func (d *DiskDrain) Run(ctx context.Context, progress func([]*v1alpha1.VolumeMove), waiting func(string)) error {
	if err := requestDrain(ctx, d.client, d.disk, false, false, func(string) {}); err != nil {
		return err
	}
	if err := MoveAll(ctx, d.client, d.plan, progress); err != nil {
		return fmt.Errorf("the drain has stopped, and the disk takes no new volume; run it again, or with --cancel: %w", err)
	}
	if err := d.awaitEmpty(ctx, waiting); err != nil || len(d.FilePools) > 0 {
		return err
	}
	return Drain(ctx, d.client, d.disk, false, waiting)
}

// awaitEmpty takes the node's own word, since only it knows where each file is.
func (d *DiskDrain) awaitEmpty(ctx context.Context, waiting func(string)) error {
	patience := time.Now().Add(reportPatience)
	return follow(ctx, d.client, d.disk.Node, func(storage *v1alpha1.NodeStorage) (bool, error) {
		var now v1alpha1.DiskStatus
		if i := slices.IndexFunc(storage.Status.Disks, func(disk v1alpha1.DiskStatus) bool { return disk.ID == d.disk.ID }); i >= 0 {
			now = storage.Status.Disks[i]
		}
		switch state, silence := model.DiskState(now.State), nodecapacity.Silence(storage); {
		case silence != "":
			return true, fmt.Errorf("node %q: %s; run this again once it is back", storage.Name, silence)
		case state == model.DiskWiping, state == model.DiskDrained, strings.Contains(now.Reason, model.FileDrainEnded):
			return true, nil
		case state == model.DiskDraining && slices.ContainsFunc(storage.Status.Jobs, func(j v1alpha1.JobStatus) bool { return j.Kind == string(model.JobVerify) }):
			waiting("waiting for old copies to be verified")
			patience = time.Now().Add(reportPatience)
		case time.Now().After(patience):
			return true, fmt.Errorf("%s is not drained: %s; see berth check", d.disk, cmp.Or(now.Reason, "its node no longer lists it"))
		}
		return false, nil
	})
}

// Cancel lets the disk take volumes again, and undoes the moves within its node that are taking volumes off it and are not committed.
func (d *DiskDrain) Cancel(ctx context.Context, waiting func(string)) error {
	if err := Drain(ctx, d.client, d.disk, true, waiting); err != nil || !d.ByMoves() {
		return err
	}
	cluster, err := inspect.ForMoves(ctx, d.client)
	if err != nil {
		return err
	}
	for _, move := range d.running(cluster) {
		if move.Status.Node != d.disk.Node {
			continue
		}
		if failure := CancelMove(ctx, d.client, move); !errors.Is(failure, model.ErrInvalid) {
			err = errors.Join(err, failure)
		}
	}
	return err
}
