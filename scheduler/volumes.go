package scheduler

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/api/v1alpha1"
)

// VolumeScheduler places the claims on one kind of pool, and ignores the others.
type VolumeScheduler interface {
	// Filter returns nil if the node has the existing volumes and space for all the
	// claims, and else the reason. It takes no lock.
	Filter(existingVolumes []*corev1.PersistentVolume, unboundPVCs *Claims, node *corev1.Node) error
	// Reserve sets space aside for all the claims, or fails and sets none aside.
	// A claim that has space there already takes no more.
	Reserve(unboundPVCs *Claims, nodeName string) error
	// Unreserve undoes Reserve, if there was one. A claim keeps its space while
	// another pod has reserved it, and once it is being provisioned.
	Unreserve(unboundPVCs *Claims, nodeName string)
	// CSIDriverName is the provisioner of the claims.
	CSIDriverName() string
}

// LVMVolumeScheduler is the VolumeScheduler of pools that are allocated by size,
// file pools among them.
type LVMVolumeScheduler struct{ bookView }

// NewLVMVolumeScheduler returns that view of a book.
func NewLVMVolumeScheduler(book *Book) *LVMVolumeScheduler {
	return &LVMVolumeScheduler{bookView{book, resizable}}
}

// NewDiskVolumeScheduler returns the view of a book that gives whole disks, both
// to claims and by limit.
func NewDiskVolumeScheduler(book *Book) VolumeScheduler { return &bookView{book, whole} }

type bookView struct {
	book *Book
	part int
}

// CSIDriverName implements VolumeScheduler.
func (s *bookView) CSIDriverName() string { return v1alpha1.CSIDriverName }

// Filter implements VolumeScheduler.
func (s *bookView) Filter(existingVolumes []*corev1.PersistentVolume, unboundPVCs *Claims, node *corev1.Node) error {
	p := &unboundPVCs.parts[s.part]
	if err := reachable(existingVolumes, node); err != nil || p.empty() {
		return err
	}
	_, err := p.fit(node.Name, s.book.view(node.Name))
	return err
}

// Reserve implements VolumeScheduler.
func (s *bookView) Reserve(unboundPVCs *Claims, nodeName string) error {
	b, p := s.book, unboundPVCs.parts[s.part]
	if p.empty() {
		return nil
	}
	b.mu.Lock()
	defer b.unlock()
	for _, c := range p.claims {
		if b.claims[keyOf(c.object)] != c || c.demand.Name == "" && !c.bound() {
			return fmt.Errorf("claim %q or its class has been deleted", c.object.Name)
		}
	}
	if t := b.tenants[p.pod]; t != nil && t.node == nodeName {
		p.request.Disks = nil
	}
	p = p.current()
	if _, err := p.fit(nodeName, b.view(nodeName)); err != nil {
		return err
	}
	b.waiting.leave(p.pod)
	for _, c := range p.claims {
		if !c.bound() {
			b.hold(c, p.pod, nodeName)
		}
	}
	b.addTenant(p.pod, &tenant{node: nodeName, holder: p.pod, disks: p.request.Disks})
	b.addClaimant(p.pod, nodeName, p.deviceClaims)
	return nil
}

// Unreserve implements VolumeScheduler.
func (s *bookView) Unreserve(unboundPVCs *Claims, nodeName string) {
	b, p := s.book, &unboundPVCs.parts[s.part]
	b.mu.Lock()
	defer b.unlock()
	for _, c := range p.claims {
		b.release(c, p.pod, nodeName)
	}
	if len(p.deviceClaims) > 0 && b.devices.claimants[p.pod].node == nodeName {
		b.removeClaimant(p.pod)
	}
	if t := b.tenants[p.pod]; len(p.request.Disks) > 0 && t != nil && !t.assigned && t.node == nodeName {
		b.removeTenant(p.pod)
	}
}
