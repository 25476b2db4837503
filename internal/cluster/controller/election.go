package controller

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"sync"
	"sync/atomic"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/uuid"
	coordination "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/client-go/tools/leaderelection"
	"k8s.io/client-go/tools/leaderelection/resourcelock"

	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/kube"
)

// LeaseName names the Lease that the leading controller holds.
const LeaseName = "berth-controller"

// A leader steps down after renewDeadline without a renewal, well before a
// rival takes a Lease that it has seen unchanged for leaseDuration.
const (
	leaseDuration = 15 * time.Second
	renewDeadline = 10 * time.Second
	retryPeriod   = 2 * time.Second
)

var errExpired = errors.New("lost the lead: its Lease was not renewed in time")

// election is the lock of client-go's elector. It watches the elector's calls, because the elector
// fences nothing: it leads on for renewDeadline after a pause of the process, or after seeing a rival.
type election struct {
	resourcelock.Interface
	// renewed is when the last successful renewal began, or nil before the first.
	renewed atomic.Pointer[time.Time]
	// unlost ends when the lead is lost, which is for good.
	unlost context.Context
	lose   context.CancelCauseFunc
}

func newElection(config Config) *election {
	host, _ := os.Hostname() // It only helps people to find the leader.
	e := &election{Interface: &resourcelock.LeaseLock{
		LeaseMeta: metav1.ObjectMeta{Namespace: config.Namespace, Name: LeaseName}, Client: coordination.New(config.Client.Leases.REST()),
		LockConfig: resourcelock.ResourceLockConfig{Identity: host + "_" + string(uuid.NewUUID())},
	}}
	e.unlost, e.lose = context.WithCancelCause(context.Background())
	return e
}

// run calls lead once the Lease is won, with a fenced context that ends with ctx or the lead.
// The Lease is given up only after lead has returned. If it was lost, run says why.
func (e *election) run(ctx context.Context, lead func(context.Context)) error {
	won := make(chan struct{})
	standing, resign := context.WithCancel(e.unlost)
	var elector sync.WaitGroup
	defer elector.Wait()
	defer resign()
	elector.Go(func() {
		leaderelection.RunOrDie(standing, leaderelection.LeaderElectionConfig{
			Lock: e, LeaseDuration: leaseDuration, RenewDeadline: renewDeadline, RetryPeriod: retryPeriod, ReleaseOnCancel: true,
			Callbacks: leaderelection.LeaderCallbacks{OnStartedLeading: func(context.Context) { close(won) }, OnStoppedLeading: func() { e.lose(errExpired) }},
		})
	})
	term, end := context.WithCancel(kube.WithFence(ctx, e.fence))
	defer context.AfterFunc(e.unlost, end)()
	select {
	case <-won:
		lead(term)
	case <-term.Done():
	}
	return context.Cause(e.unlost)
}

// fence is a kube.Fence.
func (e *election) fence() context.Context {
	if e.overdue(renewDeadline) {
		e.lose(errExpired)
	}
	return e.unlost
}

func (e *election) overdue(limit time.Duration) bool {
	last := e.renewed.Load()
	return last != nil && time.Since(*last) > limit
}

func (e *election) Get(ctx context.Context) (*resourcelock.LeaderElectionRecord, []byte, error) {
	if err := context.Cause(e.fence()); err != nil {
		return nil, nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, renewDeadline) // The elector gives a standby's calls no limit.
	defer cancel()
	record, raw, err := e.Interface.Get(ctx)
	if err == nil && e.renewed.Load() != nil && record.HolderIdentity != e.Identity() {
		e.lose(fmt.Errorf("lost the lead to %q", record.HolderIdentity))
	}
	return record, raw, err
}

func (e *election) Create(ctx context.Context, record resourcelock.LeaderElectionRecord) error {
	return e.renew(ctx, record, e.Interface.Create)
}

func (e *election) Update(ctx context.Context, record resourcelock.LeaderElectionRecord) error {
	return e.renew(ctx, record, e.Interface.Update)
}

func (e *election) renew(ctx context.Context, record resourcelock.LeaderElectionRecord, write func(context.Context, resourcelock.LeaderElectionRecord) error) error {
	ctx, cancel := context.WithTimeout(kube.WithFence(ctx, e.fence), renewDeadline)
	defer cancel()
	err := write(ctx, record)
	if err == nil {
		e.renewed.Store(&record.RenewTime.Time)
	}
	return err
}

// stuckAfter is how long after its last renewal a replica that has lost the lead may take to stop.
const stuckAfter = time.Minute

// health answers the liveness probe. A standby is alive, and so is a replica that
// cannot reach the API server, since a restart would help neither. One that has
// lost the lead and cannot finish stopping is not.
func health(e *election, csiSocket string, metrics http.Handler) http.Handler {
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", metrics)
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, r *http.Request) {
		switch {
		case e.overdue(stuckAfter):
			http.Error(w, "it has lost the lead, and has not stopped", http.StatusServiceUnavailable)
		case !socket.Live(r.Context(), csiSocket):
			http.Error(w, "nothing listens at "+csiSocket, http.StatusServiceUnavailable)
		default:
			fmt.Fprintln(w, "ok")
		}
	})
	return mux
}
