package controller

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"sync/atomic"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/uuid"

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

var errHeld = errors.New("another controller leads")

// election follows client-go's protocol for Leases. Its leaderelection package
// would link every API group into every berth process.
type election struct {
	leases              kube.Resource[*coordinationv1.Lease]
	namespace, identity string
	log                 *slog.Logger

	// seen is the Lease's last version, and seenAt when it was first seen.
	seen   string
	seenAt time.Time

	// tried is when the last try for the Lease began, whatever came of it.
	tried atomic.Pointer[time.Time]
}

func newElection(config Config) *election {
	host, _ := os.Hostname() // It only helps people to find the leader.
	e := &election{
		leases: config.Client.Leases.In(config.Namespace), namespace: config.Namespace,
		identity: host + "_" + string(uuid.NewUUID()), log: config.Log,
	}
	e.tried.Store(new(time.Now()))
	return e
}

// run calls lead once the Lease is won, with a context that ends when it is lost.
func (e *election) run(ctx context.Context, lead func(context.Context)) error {
	var renewed time.Time
	for {
		renewed = time.Now()
		err := e.claim(ctx, renewed.Add(renewDeadline))
		if err == nil {
			break
		}
		if !errors.Is(err, errHeld) && ctx.Err() == nil {
			e.log.Warn("cannot stand for election", "error", err)
		}
		if kube.Sleep(ctx, retryPeriod) != nil {
			return nil
		}
	}
	term, end := context.WithCancel(ctx)
	lost := make(chan error, 1)
	go func() {
		defer end()
		lost <- e.hold(term, renewed)
	}()
	lead(term)
	end()
	if err := <-lost; err != nil {
		return fmt.Errorf("lost the lead: %w", err)
	}
	e.resign(ctx)
	return nil
}

// hold renews the Lease until ctx ends, and returns an error if it is lost first.
func (e *election) hold(ctx context.Context, renewed time.Time) error {
	for kube.Sleep(ctx, retryPeriod) == nil {
		began, deadline := time.Now(), renewed.Add(renewDeadline)
		switch err := e.claim(ctx, deadline); {
		case err == nil:
			renewed = began
		case ctx.Err() == nil && (errors.Is(err, errHeld) || time.Now().After(deadline)):
			return err
		}
	}
	return nil
}

// claim takes or renews the Lease.
func (e *election) claim(ctx context.Context, deadline time.Time) error {
	e.tried.Store(new(time.Now()))
	ctx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	mine := coordinationv1.LeaseSpec{
		HolderIdentity: &e.identity, LeaseDurationSeconds: new(int32(leaseDuration / time.Second)), RenewTime: new(metav1.NowMicro()),
	}
	lease, err := e.leases.Get(ctx, LeaseName)
	if apierrors.IsNotFound(err) {
		_, err = e.leases.Create(ctx, &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Namespace: e.namespace, Name: LeaseName}, Spec: mine})
		return err
	} else if err != nil {
		return err
	}
	if lease.ResourceVersion != e.seen {
		e.seen, e.seenAt = lease.ResourceVersion, time.Now()
	}
	if holder := lease.Spec.HolderIdentity; holder != nil && *holder != e.identity && time.Since(e.seenAt) < leaseDuration {
		return errHeld
	}
	lease.Spec = mine
	_, err = e.leases.Update(ctx, lease)
	return err
}

// resign spares the next leader the wait for the Lease to run out.
func (e *election) resign(ctx context.Context) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), retryPeriod)
	defer cancel()
	lease, err := e.leases.Get(ctx, LeaseName)
	if err == nil && lease.Spec.HolderIdentity != nil && *lease.Spec.HolderIdentity == e.identity {
		lease.Spec.HolderIdentity = nil
		_, err = e.leases.Update(ctx, lease)
	}
	if err != nil {
		e.log.Warn("cannot give up the lead", "error", err)
	}
}
