package nodesync

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/retry"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model/nodecapacity"
	"berth.io/berth/internal/storage/ledger"
)

// signOffTimeout bounds the last write of an agent that is stopping.
const signOffTimeout = 10 * time.Second

// statusWriter is the one writer of the node's NodeStorage.
type statusWriter struct {
	storages     kube.Resource[*v1alpha1.NodeStorage]
	id, nodeName string

	mu sync.Mutex
	// last is the object as the server last gave it, or nil if that is in doubt.
	last *v1alpha1.NodeStorage
	// owners and notes go into every write, so an object that was deleted gets them back.
	owners string
	notes  []metav1.Condition
}

func openReport(ctx context.Context, client *kube.Client, id, nodeName string) (*statusWriter, error) {
	r := &statusWriter{storages: client.NodeStorages, id: id, nodeName: nodeName}
	// The write shows, before any disk is touched, that this node may use the ID.
	if err := r.read(ctx); err != nil {
		return nil, err
	}
	r.owners = r.last.Status.Owners
	return r, r.write(ctx, func(*v1alpha1.NodeStorage) {})
}

func (r *statusWriter) read(ctx context.Context) (err error) {
	if r.last, err = r.storages.Get(ctx, r.id); apierrors.IsNotFound(err) {
		r.last, err = r.storages.Create(ctx, &v1alpha1.NodeStorage{ObjectMeta: metav1.ObjectMeta{Name: r.id}})
	}
	if err != nil {
		return fmt.Errorf("NodeStorage %q: %w", r.id, err)
	}
	return nil
}

// write lets edit change the status, and stores it if it then differs.
func (r *statusWriter) write(ctx context.Context, edit func(*v1alpha1.NodeStorage)) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.writeLocked(ctx, edit)
}

func (r *statusWriter) writeLocked(ctx context.Context, edit func(*v1alpha1.NodeStorage)) error {
	stale := func(err error) bool { return apierrors.IsConflict(err) || apierrors.IsNotFound(err) }
	return retry.OnError(retry.DefaultRetry, stale, func() (err error) {
		if r.last == nil {
			if err := r.read(ctx); err != nil {
				return err
			}
		}
		next := r.last.DeepCopy()
		next.Status.NodeName, next.Status.Owners = r.nodeName, r.owners
		for _, condition := range r.notes {
			meta.SetStatusCondition(&next.Status.Conditions, condition)
		}
		if edit(next); !equality.Semantic.DeepEqual(next.Status, r.last.Status) {
			r.last, err = r.storages.UpdateStatus(ctx, next)
		}
		return err
	})
}

// observe takes note of the object as a cache has it, which may be nil. If
// another has changed it, the next write starts from the server's copy.
func (r *statusWriter) observe(seen *v1alpha1.NodeStorage) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.last != nil && (seen == nil || seen.ResourceVersion != r.last.ResourceVersion) {
		r.last = nil
	}
}

// note adds a condition to later writes.
func (r *statusWriter) note(condition metav1.Condition) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.notes = append(slices.DeleteFunc(r.notes, func(c metav1.Condition) bool { return c.Type == condition.Type }), condition)
}

// signOff spares new volumes the wait for the node's Lease to run out.
func (r *statusWriter) signOff(ctx context.Context, log *slog.Logger) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), signOffTimeout)
	defer cancel()
	err := r.write(ctx, func(storage *v1alpha1.NodeStorage) {
		nodecapacity.SetReady(&storage.Status, metav1.ConditionFalse, "Stopped", "the node's berth agent has stopped")
	})
	if err != nil {
		log.Warn("cannot report that the agent has stopped", "error", err)
	}
}

// mirror keeps the owners of whole disks in the NodeStorage, which outlives the
// node's root. A copy in the root outlives the NodeStorage, and serves berth check.
type mirror struct {
	report *statusWriter
	local  ledger.Mirror
}

// Load returns the later of the two records, or the one that is not corrupt.
func (m mirror) Load(ctx context.Context) (ledger.Owners, error) {
	m.report.mu.Lock()
	text := m.report.owners
	m.report.mu.Unlock()
	local, localErr := m.local.Load(ctx)
	if text == "" || errors.Is(localErr, ledger.ErrNewer) {
		return local, localErr
	}
	owners, err := ledger.ParseOwners(fmt.Sprintf("status.owners of NodeStorage %q", m.report.id), []byte(text))
	if localErr == nil && (errors.Is(err, ledger.ErrCorrupt) || err == nil && local.Generation > owners.Generation) {
		return local, nil
	}
	return owners, err
}

func (m mirror) Save(ctx context.Context, owners ledger.Owners) error {
	text, err := json.Marshal(owners)
	if err != nil {
		return err
	}
	if err := m.local.Save(ctx, owners); err != nil {
		return err
	}
	m.report.mu.Lock()
	defer m.report.mu.Unlock()
	m.report.owners = string(text)
	return m.report.writeLocked(ctx, func(*v1alpha1.NodeStorage) {})
}
