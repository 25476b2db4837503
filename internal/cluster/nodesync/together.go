package nodesync

import (
	"context"
	"fmt"
	"sync"
	"time"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model"
)

// snapshotGroups gathers the copyTasks of each group's snapshots. The last to come takes them all, so by then each Volume says that it has begun.
type snapshotGroups struct {
	mu        sync.Mutex
	gathering map[string]*snapshotGroup
}

type snapshotGroup struct {
	requests []model.SnapshotRequest
	// ctx ends with that of any of its tasks.
	ctx    context.Context
	cancel context.CancelFunc
	// err is the result, once done is closed.
	done chan struct{}
	err  error
}

// join adds a snapshot to its group, and says whether that is complete.
func (s *snapshotGroups) join(ctx context.Context, v *v1alpha1.Volume) (g *snapshotGroup, complete bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.gathering == nil {
		s.gathering = map[string]*snapshotGroup{}
	}
	if g = s.gathering[v.Spec.Group.ID]; g == nil {
		g = &snapshotGroup{done: make(chan struct{})}
		g.ctx, g.cancel = context.WithCancel(context.WithoutCancel(ctx))
		s.gathering[v.Spec.Group.ID] = g
	}
	g.requests = append(g.requests, model.SnapshotRequest{
		Name: v.Name, Source: v.Spec.Source, Pool: v.Spec.Pool, ObjectNamespace: v.Spec.Snapshot.Namespace, ObjectName: v.Spec.Snapshot.Name,
	})
	if complete = len(g.requests) >= v.Spec.Group.Size; complete {
		delete(s.gathering, v.Spec.Group.ID)
	}
	return g, complete
}

// disband fails a group, unless it is complete.
func (s *snapshotGroups) disband(id string, g *snapshotGroup, why error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.gathering[id] == g {
		delete(s.gathering, id)
		g.err = why
		close(g.done)
	}
}

// takeTogether returns once the group of a snapshot has been taken, or nothing is left of it.
func (a *adapter) takeTogether(ctx context.Context, v *v1alpha1.Volume) error {
	g, complete := a.snapshotGroups.join(ctx, v)
	defer g.cancel()
	defer context.AfterFunc(ctx, g.cancel)()
	if complete {
		_, g.err = a.core.Volumes.SnapshotTogether(g.ctx, g.requests, nil, nil)
		close(g.done)
	}
	select {
	case <-g.done:
	case <-ctx.Done():
		a.snapshotGroups.disband(v.Spec.Group.ID, g, ctx.Err())
	case <-time.After(groupPatience):
		a.snapshotGroups.disband(v.Spec.Group.ID, g, fmt.Errorf("the other snapshots of its group were not asked for within %v", groupPatience))
	}
	<-g.done
	return g.err
}
