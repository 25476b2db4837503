// Package backups carries out one node's BackupOrders. It stores nothing, and decides nothing: an
// order that a restart has interrupted is lost, and its temporary snapshots are erased.
package backups

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/host/restic"
	"berth.io/berth/internal/model/backup"
	"berth.io/berth/internal/storage/repository"
	"berth.io/berth/internal/storage/volumes"
)

// cacheDirectory, in the root, has restic's copies of indexes and directories. It can be deleted at any time.
const cacheDirectory = "backup-cache"

// Worker is safe for concurrent use.
type Worker struct {
	volumes  *volumes.Manager
	log      *slog.Logger
	key      backup.Key
	onChange func()
	life     context.Context
	stop     context.CancelFunc
	running  sync.WaitGroup

	mu    sync.Mutex
	tasks map[string]*task
	// steered is closed when the orders change.
	steered chan struct{}
}

type task struct {
	order  v1alpha1.BackupOrder
	report v1alpha1.BackupReport
	cancel context.CancelFunc
}

// New returns a Worker that calls onChange, which must not block and is needed only with orders, after each change of its reports.
func New(manager *volumes.Manager, onChange func()) (*Worker, error) {
	key, err := backup.NewKey()
	w := &Worker{volumes: manager, log: manager.Log, key: key, onChange: onChange, tasks: map[string]*task{}, steered: make(chan struct{})}
	w.life, w.stop = context.WithCancel(context.Background())
	return w, err
}

// Key returns the public key to which its orders' credentials are encrypted.
func (w *Worker) Key() []byte { return w.key.Public() }

// Steer replaces the orders. It starts those that are new, cancels those that are gone, and ignores any that is for another Key.
func (w *Worker) Steer(orders []v1alpha1.BackupOrder) {
	w.mu.Lock()
	defer w.mu.Unlock()
	was := w.tasks
	w.tasks = map[string]*task{}
	for _, order := range orders {
		if !bytes.Equal(order.AgentKey, w.Key()) || w.life.Err() != nil {
			continue
		}
		t := was[order.ID]
		if delete(was, order.ID); t == nil {
			t = w.start(order)
		}
		t.order, w.tasks[order.ID] = order, t
	}
	for _, t := range was {
		t.cancel()
		w.onChange()
	}
	close(w.steered)
	w.steered = make(chan struct{})
}

func (w *Worker) start(order v1alpha1.BackupOrder) *task {
	ctx, cancel := context.WithCancel(w.life)
	t := &task{report: v1alpha1.BackupReport{ID: order.ID, Stage: v1alpha1.BackupStagePreparing}, cancel: cancel}
	if order.Restore != "" {
		return t // Restore looks for it.
	}
	w.running.Go(func() {
		record, err := w.carryOut(ctx, t, order)
		if err != nil && ctx.Err() != nil {
			err = errors.New("it was interrupted")
		}
		w.report(t, func(r *v1alpha1.BackupReport) {
			if r.Stage = v1alpha1.BackupStageDone; err != nil {
				r.Stage, r.Reason = v1alpha1.BackupStageFailed, err.Error()
			} else if record.ID != "" {
				r.Time, r.Claims = new(metav1.NewMicroTime(record.Time)), record.Claims
			}
		})
	})
	return t
}

func (w *Worker) carryOut(ctx context.Context, t *task, order v1alpha1.BackupOrder) (none repository.Record, _ error) {
	r, err := w.open(ctx, order)
	switch {
	case err != nil:
		return none, err
	case order.Take != nil:
		return w.take(ctx, t, order, r)
	case order.Find != "":
		return r.Find(ctx, order.Find)
	}
	return none, r.Expire(ctx, order.Forget)
}

func (w *Worker) open(ctx context.Context, order v1alpha1.BackupOrder) (none repository.Repository, _ error) {
	if order.Refusal != "" {
		return none, errors.New(order.Refusal)
	}
	access, err := w.key.Unseal(order.Access, order.ID)
	if err != nil {
		return none, err
	}
	if access.Namespace != order.Namespace {
		return none, fmt.Errorf("its credentials are not those of namespace %q", order.Namespace)
	}
	program, _, err := restic.Find(ctx)
	return repository.New(restic.Program{Path: program, Cache: w.volumes.Root.File(cacheDirectory)}, access), err
}

func (w *Worker) report(t *task, change func(*v1alpha1.BackupReport)) {
	w.mu.Lock()
	change(&t.report)
	w.mu.Unlock()
	w.onChange()
}

// await returns once done, which is called under the lock, says so.
func (w *Worker) await(ctx context.Context, done func() bool) error {
	for {
		w.mu.Lock()
		steered, ended := w.steered, done()
		w.mu.Unlock()
		if ended {
			return nil
		}
		select {
		case <-steered:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// Reports answers the orders, but for restores, whose volumes say how they have ended.
func (w *Worker) Reports() (reports []v1alpha1.BackupReport) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for t := range maps.Values(w.tasks) {
		if t.order.Restore == "" {
			reports = append(reports, t.report)
		}
	}
	slices.SortFunc(reports, func(a, b v1alpha1.BackupReport) int { return cmp.Compare(a.ID, b.ID) })
	return reports
}

// Recover erases the temporary snapshots that a crash has left. It comes before any order.
func (w *Worker) Recover() {
	for v := range w.volumes.Ledger.State().Volumes.All() {
		if v.Model("").Temporary() {
			w.drop(v.Name)
		}
	}
}

// drop erases a temporary snapshot, and if that fails keeps trying in the background.
func (w *Worker) drop(name string) {
	err := w.volumes.DropTemporary(context.WithoutCancel(w.life), name)
	if err == nil {
		return
	}
	w.log.Warn("cannot erase a temporary snapshot yet", "volume", name, "error", err)
	w.running.Go(func() {
		for err != nil && async.Sleep(w.life, dropPause) == nil {
			err = w.volumes.DropTemporary(w.life, name)
		}
	})
}

// Close interrupts its work, and waits for it.
func (w *Worker) Close() {
	w.mu.Lock()
	w.stop()
	w.mu.Unlock()
	w.running.Wait()
}
