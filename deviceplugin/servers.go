package deviceplugin

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/base/logonce"
	"berth.io/berth/internal/driver/device/server"
)

// retryPause follows a failure to offer a Pool. Nothing else is timed.
const retryPause = 5 * time.Second

// poolServers keeps one server for each Pool of a ledger, listing its disks.
// Calls of start and stop must not overlap.
type poolServers struct {
	ledger  Ledger
	options options
	// byPool is replaced, never changed.
	byPool atomic.Pointer[map[string]*server.Server]
	// halt ends the goroutine that follows the ledger, and waits for it.
	halt func()
}

func newPoolServers(ledger Ledger, o options) *poolServers {
	s := &poolServers{ledger: ledger, options: o, halt: func() {}}
	s.byPool.Store(new(map[string]*server.Server))
	return s
}

func (s *poolServers) first() *server.Server {
	servers := *s.byPool.Load()
	if len(servers) == 0 {
		return nil
	}
	return servers[slices.Min(slices.Collect(maps.Keys(servers)))]
}

// start calls open on the server of each Pool, now and as Pools come.
func (s *poolServers) start(open func(*server.Server) error) error {
	s.halt()
	changed := s.ledger.Changed()
	if err := s.reconcile(open); err != nil {
		return err
	}
	s.halt = async.Start(context.Background(), func(ctx context.Context) { s.follow(ctx, changed, open) })
	return nil
}

func (s *poolServers) follow(ctx context.Context, changed <-chan struct{}, open func(*server.Server) error) {
	var retry <-chan time.Time
	var failures logonce.Filter
	for {
		select {
		case <-ctx.Done():
			return
		case <-changed:
		case <-retry:
		}
		changed, retry = s.ledger.Changed(), nil
		err := s.reconcile(open)
		if err != nil {
			retry = time.After(retryPause)
		}
		if failures.Fresh(err) {
			s.options.log.Error("Cannot offer every Pool; retrying", "error", err)
		}
	}
}

func (s *poolServers) reconcile(open func(*server.Server) error) (err error) {
	offers, _ := s.ledger.Offers()
	if only := s.options.pool; only != nil {
		offers = map[string][]*pluginapi.Device{only.Name: offers[only.Name]}
	}
	last, next := *s.byPool.Load(), map[string]*server.Server{}
	names := slices.Sorted(maps.Keys(offers)) // The same faults must make the same error.
	for _, name := range names {
		if next[name] = last[name]; next[name] == nil {
			next[name] = newPoolServer(name, s.ledger, s.options)
		}
		err = errors.Join(err, next[name].SetDevices(offers[name]))
	}
	s.byPool.Store(&next)
	for name, one := range last {
		if next[name] == nil {
			err = errors.Join(err, one.Stop())
		}
	}
	for _, name := range names {
		err = errors.Join(err, open(next[name]))
	}
	return err
}

func (s *poolServers) stop() (err error) {
	s.halt()
	for _, one := range *s.byPool.Load() {
		err = errors.Join(err, one.Stop())
	}
	return err
}
