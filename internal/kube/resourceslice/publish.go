package resourceslice

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/kube"
)

var errTaintsDropped = errors.New("the API server drops device taints, so failing devices are withdrawn instead")

// Publisher writes one node's slices.
type Publisher struct {
	Client   *kube.Client
	NodeName string
	// Node returns the Node, which owns the slices, or nil if there is none.
	Node func() *corev1.Node
	// Devices returns what is to be listed.
	Devices func() []resourceapi.Device
	// Follow calls its argument whenever Devices may have changed, until ctx ends.
	Follow func(ctx context.Context, changed func())
	Log    *slog.Logger

	cache     *kube.Cache[*resourceapi.ResourceSlice]
	taintless bool
}

// Run publishes until ctx ends. It writes again what a kubelet has deleted, and
// leaves the slices in place when it returns.
func (p *Publisher) Run(ctx context.Context) {
	var tasks sync.WaitGroup
	defer tasks.Wait()
	work := kube.NewQueue("slices")
	defer work.ShutDown()
	wake := func() { work.Add(p.NodeName) }
	p.cache = p.resource().Cache(kube.CacheOptions[*resourceapi.ResourceSlice]{OnChange: func(_, _ *resourceapi.ResourceSlice) { wake() }})
	if kube.Follow(ctx, &tasks, p.cache) == nil {
		tasks.Go(func() { p.Follow(ctx, wake) })
		work.Work(ctx, p.Log, 1, func(ctx context.Context, _ string) error { return p.sync(ctx) })
	}
}

func (p *Publisher) resource() kube.Resource[*resourceapi.ResourceSlice] {
	return p.Client.ResourceSlices.Where(resourceapi.ResourceSliceSelectorNodeName, p.NodeName)
}

func (p *Publisher) own(all []*resourceapi.ResourceSlice) []*resourceapi.ResourceSlice {
	all = slices.DeleteFunc(all, func(s *resourceapi.ResourceSlice) bool { return s.Spec.Driver != v1alpha1.DRADriverName })
	slices.SortFunc(all, func(a, b *resourceapi.ResourceSlice) int { return cmp.Compare(a.Name, b.Name) })
	return all
}

func tainted(device resourceapi.Device) bool { return len(device.Taints) > 0 }

func (p *Publisher) sync(ctx context.Context) error {
	devices := p.Devices()
	if p.taintless {
		devices = slices.DeleteFunc(devices, tainted)
	}
	if cached := p.own(p.cache.List()); slices.Equal(Plan(p.NodeName, cached, devices), cached) {
		return nil
	}
	// The cache may not show the last writes yet.
	existing, err := p.resource().List(ctx)
	if err != nil {
		return err
	}
	existing = p.own(existing)
	planned := Plan(p.NodeName, existing, devices)
	for _, slice := range planned {
		if !slices.Contains(existing, slice) {
			if err := p.write(ctx, slice); err != nil {
				return err
			}
		}
	}
	for _, slice := range existing[min(len(planned), len(existing)):] {
		err = errors.Join(err, p.Client.ResourceSlices.Delete(ctx, slice))
	}
	return err
}

func (p *Publisher) write(ctx context.Context, slice *resourceapi.ResourceSlice) error {
	store := p.Client.ResourceSlices.Update
	if slice.Name == "" {
		node := p.Node()
		if node == nil {
			return errors.New("there is no Node to own the ResourceSlices")
		}
		store = p.Client.ResourceSlices.Create
		slice.OwnerReferences = kube.OwnedBy(node)
	}
	stored, err := store(ctx, slice)
	if err == nil && slices.ContainsFunc(slice.Spec.Devices, tainted) && !slices.ContainsFunc(stored.Spec.Devices, tainted) {
		p.taintless, err = true, errTaintsDropped
	}
	return err
}
