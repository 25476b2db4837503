package scheduler

import (
	"errors"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"sigs.k8s.io/yaml"
)

// Scheduler places all of a pod's storage on one node, or none of it.
type Scheduler struct {
	book  *Book
	kinds []VolumeScheduler
}

// NewScheduler returns a scheduler of every kind of pool in a book.
func NewScheduler(book *Book) *Scheduler {
	return &Scheduler{book, []VolumeScheduler{NewLVMVolumeScheduler(book), NewDiskVolumeScheduler(book)}}
}

// Filter returns nil if the node can take the pod, and else the reason, in bytes
// and disks. It takes no lock.
func (s *Scheduler) Filter(needs Needs, node *corev1.Node) error {
	for _, kind := range s.kinds {
		if err := kind.Filter(needs.Existing, needs.Unbound, node); err != nil {
			return err
		}
	}
	return nil
}

// score rates a node from 0 to 100, by how much of its pools the pod would leave
// free. A node where it does not fit, or would wait for a wipe, gets 0. For a pod
// with copies to make, nine tenths of it is for how much of their sources the node has.
func (s *Scheduler) score(needs Needs, node *corev1.Node, by strategy) int {
	v, sum, count := s.book.view(node.Name), 0, 0
	near, copies := 0, false
	for i := range needs.Unbound.parts {
		if p := &needs.Unbound.parts[i]; p.wantsCapacity() {
			free, err := p.fit(node.Name, v)
			if err != nil || free == afterWaiting {
				return 0
			}
			sum, count = sum+free, count+1
			if percent, some := p.query.Near(v.capacity.ID); some {
				near, copies = percent, true
			}
		}
	}
	if count == 0 {
		return 0
	}
	score := sum / count
	if by == packing {
		score = 100 - score
	}
	if copies {
		return (9*near + score) / 10
	}
	return score
}

// Reserve reserves capacity for the pod on a node, until its agent has counted it.
// It checks the fit again, and leaves nothing reserved if it fails.
func (s *Scheduler) Reserve(needs Needs, nodeName string) error {
	for _, kind := range s.kinds {
		if err := kind.Reserve(needs.Unbound, nodeName); err != nil {
			s.Unreserve(needs, nodeName)
			return err
		}
	}
	return nil
}

// Unreserve undoes Reserve, if there was one.
func (s *Scheduler) Unreserve(needs Needs, nodeName string) {
	for _, kind := range s.kinds {
		kind.Unreserve(needs.Unbound, nodeName)
	}
}

// strategy says which of the nodes that have space is preferred.
type strategy string

const (
	// spreading prefers the node whose pools stay emptiest. It is the default.
	spreading strategy = "Spread"
	// packing prefers the fullest, which keeps space elsewhere for large claims.
	packing strategy = "Pack"
)

// args is the plugin's entry in a profile's pluginConfig.
type args struct {
	Strategy strategy `json:"strategy"`
}

func parseArgs(object runtime.Object) (args, error) {
	parsed := args{Strategy: spreading}
	if object == nil {
		return parsed, nil
	}
	raw, ok := object.(*runtime.Unknown)
	if !ok {
		return parsed, errors.New("they must have no kind")
	}
	if err := yaml.UnmarshalStrict(raw.Raw, &parsed); err != nil {
		return parsed, err
	}
	if parsed.Strategy != spreading && parsed.Strategy != packing {
		return parsed, fmt.Errorf("strategy: %q is neither %s nor %s", parsed.Strategy, spreading, packing)
	}
	return parsed, nil
}
