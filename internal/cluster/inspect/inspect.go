// Package inspect lists a cluster's volumes and disks for people, in the
// terms that one node's listings use. It only reads.
package inspect

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/moveplan"
	"berth.io/berth/internal/model/nodecapacity"
	"berth.io/berth/internal/storage/jobs"
)

// Volumes lists the cluster's volumes, by claim.
func Volumes(ctx context.Context, client *kube.Client) (volumes []model.Volume, _ error) {
	objects, err := client.Volumes.List(ctx)
	var storages map[string]*v1alpha1.NodeStorage
	if slices.ContainsFunc(objects, func(v *v1alpha1.Volume) bool { return v.Spec.Standby != nil }) {
		storages, err = client.NodeStorages.Map(ctx)
	}
	for _, v := range objects {
		found := model.VolumeOf(v)
		if v.Spec.Standby != nil {
			found.Standby = moveplan.StandbyOf(v, storages)
		}
		volumes = append(volumes, found)
	}
	slices.SortStableFunc(volumes, func(a, b model.Volume) int {
		return cmp.Or(cmp.Compare(a.ClaimNamespace, b.ClaimNamespace), cmp.Compare(a.ClaimName, b.ClaimName))
	})
	return volumes, err
}

// Disk is a disk as its node last reported it.
type Disk struct {
	// Node is the node's ID.
	Node string `json:"node"`
	v1alpha1.DiskStatus
	// Silence says why the report may be out of date.
	Silence string `json:"silence,omitempty"`
}

// Is says whether name is the disk's path, ID or short ID.
func (d Disk) Is(name string) bool {
	return name != "" && (name == d.Path || name == d.ID || name == model.DiskID(d.ID).Short())
}

func (d Disk) String() string {
	if d.Path == "" {
		return fmt.Sprintf("disk %s of node %s", d.ID, d.Node)
	}
	return fmt.Sprintf("%s (%s) of node %s", d.Path, d.ID, d.Node)
}

// Disks lists the disks that have one of the names, or all if none is given. A
// name that no disk has is inventory.ErrNotFound. A node's ID narrows the list.
func Disks(ctx context.Context, client *kube.Client, node string, names ...string) (disks []Disk, _ error) {
	storages, err := client.NodeStorages.List(ctx)
	if err != nil {
		return nil, err
	}
	for _, storage := range storages {
		for _, status := range storage.Status.Disks {
			d := Disk{Node: storage.Name, DiskStatus: status, Silence: nodecapacity.Silence(storage)}
			if (node == "" || node == d.Node) && (len(names) == 0 || slices.ContainsFunc(names, d.Is)) {
				disks = append(disks, d)
			}
		}
	}
	for _, name := range names {
		if !slices.ContainsFunc(disks, func(d Disk) bool { return d.Is(name) }) {
			return nil, fmt.Errorf("%q: %w", name, inventory.ErrNotFound)
		}
	}
	return disks, nil
}

// Jobs lists the jobs that the nodes last reported. A node's ID narrows the list.
func Jobs(ctx context.Context, client *kube.Client, node string) (list []model.Job, _ error) {
	storages, err := client.NodeStorages.List(ctx)
	for _, storage := range storages {
		for _, j := range storage.Status.Jobs {
			if node == "" || node == storage.Name {
				list = append(list, model.Job{
					ID: j.ID, Kind: model.JobKind(j.Kind), Node: storage.Name, Subject: j.Subject, State: model.JobState(j.State), Reason: j.Reason,
					Started: j.Started.UTC(), DoneBytes: j.DoneBytes, TotalBytes: j.TotalBytes, BytesPerSecond: j.BytesPerSecond, Cancellable: j.Cancellable,
				})
			}
		}
	}
	return list, err
}

// MadeBy says whether a Volume is an unfinished copy whose job has that ID.
func MadeBy(v *v1alpha1.Volume, id string) bool {
	kind, _, _ := strings.Cut(id, "-")
	key := cmp.Or(model.Admission(v).Incoming.Transfer, v.Name)
	return v.Status.Phase == v1alpha1.VolumePending && jobs.ID(model.JobKind(kind), key) == id
}
