package controller

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"k8s.io/apimachinery/pkg/util/uuid"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/nodecapacity"
	"berth.io/berth/internal/model/placement"
)

// writeTimeout bounds how long one admission keeps others on its node waiting.
const writeTimeout = 10 * time.Second

// schedule writes the Volume for a demand, with those of its pod's other claims,
// on the first of the nodes that has space for them all. With no nodes named it
// tries all, the emptiest first. The cache has the Volumes when it returns.
func (c *controller) schedule(ctx context.Context, demand placement.Demand, nodes []string) error {
	claim, err := c.claimOf(ctx, demand)
	if err != nil {
		return err
	}
	if claim != nil && claim.Spec.StorageClassName != nil {
		demand.Class = *claim.Spec.StorageClassName
		c.awaitPod(ctx, claim)
	}
	// A claim that binds at once may go to any of the nodes, and is made soonest beside its source.
	if i := slices.Index(nodes, demand.SourceNode); i > 0 && demand.SourceNode != "" {
		nodes = slices.Concat(nodes[i:i+1], nodes[:i], nodes[i+1:])
	}
	if slices.Contains(nodes, "") {
		return status.Errorf(codes.InvalidArgument, "a StorageClass that binds at once can limit its topology only by %s", v1alpha1.TopologyKey)
	}
	if nodes = slices.Compact(nodes); len(nodes) == 0 {
		nodes = c.rank(demand)
	}
	var refusal error
	for _, id := range nodes {
		err := c.scheduleOn(ctx, id, demand, len(nodes) == 1)
		if _, misfit := errors.AsType[*placement.Misfit](err); !misfit {
			return err
		}
		refusal = cmp.Or(refusal, err)
	}
	switch len(nodes) {
	case 0:
		return status.Error(codes.ResourceExhausted, "no node's berth agent has reported")
	case 1:
		return refusal
	}
	return fmt.Errorf("none of %d nodes has space; %w", len(nodes), refusal)
}

// rank returns every node's ID: those where the demand fits, its source's and then the emptiest
// first, and then the rest, the nearest miss first.
func (c *controller) rank(demand placement.Demand) []string {
	ids, merit := c.nodeIDs(), map[string]int64{}
	for _, id := range ids {
		plan, err := placement.Fit(c.capacity(id), placement.Request{Claims: []placement.Demand{demand}})
		if merit[id] = int64(plan.Score); id == demand.SourceNode {
			merit[id] += 101
		}
		if misfit, ok := errors.AsType[*placement.Misfit](err); ok {
			merit[id] = -cmp.Or(misfit.MissingBytes, 2*placement.MaxBytes)
		}
	}
	slices.SortStableFunc(ids, func(a, b string) int { return cmp.Compare(merit[b], merit[a]) })
	return ids
}

// scheduleOn fails with a *placement.Misfit if the node lacks space. If it is the
// only choice, that is checked against the server too: the scheduler that chose
// it may have seen space which the cache has not.
func (c *controller) scheduleOn(ctx context.Context, id string, demand placement.Demand, onlyChoice bool) error {
	lock, _ := c.nodeLocks.LoadOrStore(id, new(sync.Mutex))
	lock.(*sync.Mutex).Lock()
	defer lock.(*sync.Mutex).Unlock()
	if c.term.Err() != nil {
		return errNotLeading // The cache may lack what the last admission wrote.
	}
	if c.volumes.Get(demand.Name) != nil {
		return nil // Another claim of its pod brought it in.
	}
	groups, storage := c.groups(demand, id), c.storages.Get(id)
	if groups[0].torn {
		return status.Error(codes.Aborted, "an interrupted admission of the pod's other claims has to end first")
	}
	demands, err := firstFit(c.capacityBy(storage, id), groups)
	if err != nil && onlyChoice && id == objectName(id) {
		if storage, err = c.Client.NodeStorages.Find(ctx, id); err != nil {
			return err
		}
		demands, err = firstFit(c.capacityBy(storage, id), groups)
	}
	if err != nil && storage == nil {
		return fmt.Errorf("node %q: %s, so %w", id, nodecapacity.Silence(nil), err)
	} else if err != nil {
		return fmt.Errorf("node %q: %w", id, err)
	}
	var together *v1alpha1.VolumeGroup
	if len(demands) > 1 {
		together = &v1alpha1.VolumeGroup{ID: string(uuid.NewUUID()), Size: len(demands)}
	}
	return c.write(ctx, storage, demands, together)
}

func firstFit(capacity placement.Node, groups []group) (_ []placement.Demand, refusal error) {
	for _, g := range groups {
		_, err := placement.Fit(capacity, g.Request)
		if err == nil {
			return g.Spread(), nil
		}
		refusal = cmp.Or(refusal, err)
	}
	return nil, refusal
}

// write makes the Volumes of a group, even if the caller gives up or the controller is stopping: half a group is
// refused by its agent. Only the loss of the lead cuts it short.
func (c *controller) write(ctx context.Context, storage *v1alpha1.NodeStorage, demands []placement.Demand, together *v1alpha1.VolumeGroup) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), writeTimeout)
	defer cancel()
	made, err := c.makeVolumes(ctx, storage, demands, together)
	// The next admission on this node must see them.
	defer context.AfterFunc(c.term, cancel)()
	for _, d := range made {
		if _, unseen := c.volumes.Await(ctx, d.Name, func(v *v1alpha1.Volume) bool { return v != nil }); unseen != nil {
			return cmp.Or(err, unseen)
		}
		c.outstanding.note(storage.Name, d.Name) // The cache calls volumeChanged only after it shows the Volume.
	}
	return err
}

// makeVolumes returns the demands that it has made Volumes for, even with an error.
func (c *controller) makeVolumes(ctx context.Context, storage *v1alpha1.NodeStorage, demands []placement.Demand, together *v1alpha1.VolumeGroup) ([]placement.Demand, error) {
	for i, d := range demands {
		v := model.ObjectFor(d, storage)
		v.Spec.Group = together
		if old := c.volumes.Get(d.Name); old != nil && spent(old) {
			if err := c.discard(ctx, old); err != nil {
				return demands[:i], err
			}
		}
		if _, err := c.Client.Volumes.Create(ctx, v); err != nil {
			return demands[:i], err
		}
	}
	return demands, nil
}

// outstanding remembers, by node ID, which Volumes a node's report may not count yet.
// A node's other Volumes are then looked at once for each report, and not for each claim.
type outstanding struct {
	sync.Mutex
	reports map[string]uncounted
}

type uncounted struct {
	by    *v1alpha1.NodeStorage
	names map[string]bool
}

// note follows each change of a Volume in the cache.
func (o *outstanding) note(id, name string) {
	o.Lock()
	defer o.Unlock()
	if report, known := o.reports[id]; known {
		report.names[name] = true
	}
}

// capacity returns what the node with that ID can still give.
func (c *caches) capacity(id string) placement.Node { return c.capacityBy(c.storages.Get(id), id) }

// capacityBy is capacity, by a report that may be nil.
func (c *caches) capacityBy(storage *v1alpha1.NodeStorage, id string) placement.Node {
	o := &c.outstanding
	o.Lock()
	defer o.Unlock()
	if storage == nil {
		delete(o.reports, id)
		return placement.Node{}
	}
	report := o.reports[id]
	if report.by != storage {
		report = uncounted{storage, map[string]bool{}}
		for _, v := range c.volumes.Indexed(id) {
			report.names[v.Name] = true
		}
		o.reports[id] = report
	}
	var volumes []*v1alpha1.Volume
	for name := range report.names {
		if v := c.volumes.Get(name); v != nil && v.Spec.Node == id && nodecapacity.Outstanding(storage, v) {
			volumes = append(volumes, v)
		} else {
			delete(report.names, name)
		}
	}
	return nodecapacity.Capacity(storage, volumes)
}
