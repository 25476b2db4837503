package controller

import (
	"sync"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model/nodecapacity"
	"berth.io/berth/internal/model/placement"
)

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
