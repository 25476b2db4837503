// Package controller is berth's part in a cluster's control plane. It serves the
// CSI controller service over Volume objects, publishes capacity, notices silent
// nodes and explains pending pods. It never touches a disk, and asks for data to
// be erased only for a CSI call that deletes it, or when nobody was ever given the volume.
package controller

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/url"
	"sync"
	"sync/atomic"
	"time"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/tools/record"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/dra"
	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/cluster/drainhook"
	"berth.io/berth/internal/cluster/mover"
	"berth.io/berth/internal/driver/csi"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/node/director"
	"berth.io/berth/internal/node/metrics"
)

// workers is how many keys of one kind are worked on at once.
const workers = 8

// Config configures Run.
type Config struct {
	Client *kube.Client
	// Namespace holds the Leases and the CSIStorageCapacity objects.
	Namespace string
	// Socket is where the provisioner finds the CSI controller service.
	Socket string
	// Listen is the TCP address of the liveness probe and the metrics. Empty serves none.
	Listen string
	// DrainWebhook is the TCP address of the webhook for evictions, which every replica serves. Empty serves none.
	DrainWebhook string
	// Capacity publishes CSIStorageCapacity. Without it, those that were published are deleted.
	Capacity bool
	// Devices, if set, runs while this replica leads.
	Devices *dra.Controller
	// Log defaults to slog's default.
	Log *slog.Logger
}

var errNotLeading = status.Error(codes.Unavailable, "this controller is not the leader")

type controller struct {
	Config
	caches
	election *election
	events   record.EventRecorder
	mover    *mover.Mover
	director *director.Director
	// leading is set once this replica leads and its caches are full.
	leading atomic.Bool
	// term ends with the lead, and so do the caches. It is set before leading is.
	term context.Context

	leftovers, bindingWork, capacityWork, livenessWork, heirWork, diskWork, restoreWork, podWork kube.Queue

	nodeLocks  sync.Map // a node's ID to *sync.Mutex
	deleting   sync.Map // the names of the volumes that calls are deleting
	heartbeats sync.Map // a node's name to the time.Time at which it was last heard
	explained  sync.Map // a pod's key to its last explanation
	// uncontestedSince has, by node ID and disk, since when the disk has waited to be cleared. It is contest's own.
	uncontestedSince map[string]map[string]time.Time
}

// Run waits to be the leader, and leads until ctx ends. It then returns nil, or
// an error if it lost the lead. Until it leads it tells Probe that it is not
// ready, so the provisioner beside it waits too and needs no election of its own.
func Run(ctx context.Context, config Config) (err error) {
	config.Log = cmp.Or(config.Log, slog.Default())
	c := &controller{Config: config, election: newElection(config), director: director.New(config.Log), uncontestedSince: map[string]map[string]time.Time{}}
	if config.Listen != "" {
		probes, err := new(net.ListenConfig).Listen(ctx, "tcp", config.Listen)
		if err != nil {
			return fmt.Errorf("serve the liveness probe: %w", err)
		}
		// It answers for as long as stopping takes.
		defer async.Start(context.WithoutCancel(ctx), func(ctx context.Context) {
			_ = socket.Serve(ctx, probes, health(c.election, config.Socket, metrics.Serve(config.Log, c.director))) // The probe shows a failure.
		})()
	}
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	if config.DrainWebhook != "" {
		evictions, failed := new(net.ListenConfig).Listen(ctx, "tcp", config.DrainWebhook)
		if failed != nil {
			return fmt.Errorf("serve the drain webhook: %w", failed)
		}
		end := async.Start(ctx, func(ctx context.Context) {
			defer stop()
			failed = drainhook.Serve(ctx, evictions, drainhook.Config{Client: config.Client, Namespace: config.Namespace, Log: config.Log})
		})
		defer func() {
			end()
			err = errors.Join(err, failed)
		}()
	}
	listener, err := socket.Listen(config.Socket)
	if err != nil {
		return err
	}
	server := csi.NewServer(volumes{c}, grpc.ChainUnaryInterceptor(c.standBy, c.keepRefusals), grpc.WaitForHandlers(true))
	served := make(chan error, 1)
	go func() {
		served <- server.Serve(listener)
		stop()
	}()
	err = c.election.run(ctx, func(ctx context.Context) {
		var loops sync.WaitGroup
		loops.Go(func() { c.lead(ctx) })
		<-ctx.Done()
		server.Stop() // It ends the calls and waits for them, so that none outlives the lead.
		loops.Wait()
	})
	server.Stop()
	if failed := <-served; !errors.Is(failed, grpc.ErrServerStopped) {
		err = errors.Join(err, failed)
	}
	return err
}

func (c *controller) standBy(ctx context.Context, request any, _ *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
	if c.leading.Load() && c.election.fence().Err() == nil {
		return handle(kube.WithFence(ctx, c.election.fence), request)
	}
	switch request.(type) {
	case *spec.ProbeRequest:
		return &spec.ProbeResponse{Ready: wrapperspb.Bool(false)}, nil
	case *spec.GetPluginInfoRequest: // The snapshotter asks before it probes, and exits on an error.
		return handle(ctx, request)
	}
	return nil, errNotLeading
}

func (c *controller) lead(ctx context.Context) {
	loops := []struct {
		queue   *kube.Queue
		subject string
		workers int
		do      func(context.Context, string) error
	}{
		{&c.leftovers, "volume", workers, c.tidy},
		{&c.bindingWork, "volume", workers, c.follow},
		{&c.capacityWork, "node", workers, c.publishCapacity},
		{&c.livenessWork, "node", workers, c.checkLiveness},
		{&c.heirWork, "node", 1, c.nameHeir},
		{&c.diskWork, "node", 1, c.contest},
		{&c.podWork, "pod", 1, c.explain},
	}
	for _, loop := range loops {
		*loop.queue = kube.NewQueue(loop.subject)
	}
	c.term, c.events = ctx, c.Client.Recorder(ctx, corev1.EventSource{Component: v1alpha1.CSIDriverName})
	c.restoreWork = kube.NewQueue("claim")
	c.mover = mover.New(c.Client, c.Log, c.events)
	var tasks sync.WaitGroup
	if err := kube.Follow(ctx, &tasks, c.makeCaches()...); err == nil {
		c.leading.Store(true)
		c.Log.Info("leading")
	}
	for _, loop := range loops {
		tasks.Go(func() { loop.queue.Work(ctx, c.Log, loop.workers, loop.do) })
	}
	tasks.Go(func() {
		c.mover.Run(ctx, mover.Caches{Storages: c.storages, Volumes: c.volumes, Nodes: c.nodes, Persistent: c.persistent, Claims: c.claims, Classes: c.classes})
	})
	tasks.Go(func() { c.directBackups(ctx) })
	tasks.Go(func() { c.followContents(ctx, &tasks) })
	tasks.Go(func() { c.runSnapshotPolicies(ctx, &tasks) })
	if c.Devices != nil {
		_ = c.Devices.Run(ctx, workers) // It fails only without workers.
	}
	tasks.Wait()
}

// unavailable marks a failure of the API server as one after which a write may
// yet have happened, so that the provisioner keeps trying.
func unavailable(err error) error {
	_, refused := errors.AsType[*apierrors.StatusError](err)
	_, unreached := errors.AsType[*url.Error](err)
	if refused || unreached {
		return status.Errorf(codes.Unavailable, "the API server: %v", err)
	}
	return err
}
