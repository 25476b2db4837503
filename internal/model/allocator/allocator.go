// Package allocator chooses devices for ResourceClaims with upstream's structured
// allocator, and finds the reasons that it does not give. It never does I/O.
package allocator

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/dynamic-resource-allocation/cel"
	"k8s.io/dynamic-resource-allocation/structured"
	"k8s.io/utils/ptr"

	"berth.io/berth/api/v1alpha1"
)

const (
	// searchTime bounds a search, which constraints can make exponential.
	searchTime        = 10 * time.Second
	cachedExpressions = 32
)

// ErrNoFit means that a node lacks the devices, which may change.
var ErrNoFit = errors.New("cannot be allocated")

// Allocator allocates from one state of a cluster.
type Allocator struct {
	classes  classes
	slices   []*resourceapi.ResourceSlice
	taken    sets.Set[structured.DeviceID]
	compiled *cel.Cache
}

// New returns an allocator of the slices' devices, less those that the claims have.
// Of two classes with one name, the first counts.
func New(all []*resourceapi.DeviceClass, slices []*resourceapi.ResourceSlice, claims []*resourceapi.ResourceClaim) *Allocator {
	a := &Allocator{classes: all, slices: slices, taken: sets.New[structured.DeviceID](), compiled: cel.NewCache(cachedExpressions, cel.Features{})}
	for _, claim := range claims {
		for _, r := range Results(claim) {
			a.taken.Insert(structured.MakeDeviceID(r.Driver, r.Pool, r.Device))
		}
	}
	return a
}

// Allocate returns an allocation on the node for each claim, in order, or for
// none. An error that is not ErrNoFit is a fault of a claim or a class.
func (a *Allocator) Allocate(ctx context.Context, node *corev1.Node, claims []*resourceapi.ResourceClaim) ([]resourceapi.AllocationResult, error) {
	for _, claim := range claims {
		for _, request := range claim.Spec.Devices.Requests {
			if request.Exactly != nil && ptr.Deref(request.Exactly.AdminAccess, false) {
				return nil, fmt.Errorf("claim %q, request %q: adminAccess is refused, because a disk has one holder", claim.Name, request.Name)
			}
		}
	}
	ctx, cancel := context.WithTimeout(ctx, searchTime)
	defer cancel()
	results, err := a.search(ctx, node, a.taken, claims...)
	if err == nil && results == nil && len(claims) > 0 {
		err = a.explain(ctx, node, claims)
	}
	return results, err
}

func (a *Allocator) search(ctx context.Context, node *corev1.Node, taken sets.Set[structured.DeviceID], claims ...*resourceapi.ResourceClaim) ([]resourceapi.AllocationResult, error) {
	features := structured.Features{DeviceTaints: true, PrioritizedList: true}
	search, err := structured.NewAllocator(ctx, features, structured.AllocatedState{AllocatedDevices: taken}, a.classes, a.slices, a.compiled)
	if err != nil {
		return nil, err
	}
	results, err := search.Allocate(ctx, node, claims)
	if errors.Is(err, structured.ErrFailedAllocationOnNode) {
		err = fmt.Errorf("the claims %w: %w", ErrNoFit, err)
	}
	return results, err
}

// explain looks for the smallest part of the claims that does not fit.
func (a *Allocator) explain(ctx context.Context, node *corev1.Node, claims []*resourceapi.ResourceClaim) error {
	for _, claim := range claims {
		for _, request := range claim.Spec.Devices.Requests {
			if reason := a.shortage(ctx, node, claim, request); reason != "" {
				return fmt.Errorf("claim %q %w: request %q %s", claim.Name, ErrNoFit, request.Name, reason)
			}
		}
		if !a.fits(ctx, node, a.taken, claim) {
			return fmt.Errorf("claim %q %w: %s", claim.Name, ErrNoFit, conflict(claim))
		}
	}
	return fmt.Errorf("the claims %w together: each alone would fit", ErrNoFit)
}

func (a *Allocator) fits(ctx context.Context, node *corev1.Node, taken sets.Set[structured.DeviceID], claim *resourceapi.ResourceClaim) bool {
	results, _ := a.search(ctx, node, taken, claim) // The whole search has reported any fault.
	return results != nil
}

func conflict(claim *resourceapi.ResourceClaim) string {
	var attributes []string
	for _, c := range claim.Spec.Devices.Constraints {
		if c.MatchAttribute != nil {
			attributes = append(attributes, string(*c.MatchAttribute))
		}
	}
	if len(attributes) == 0 {
		return "its requests compete for the same free devices"
	}
	return "too few free devices agree on " + strings.Join(attributes, " and ")
}

// shortage says why one request does not fit even alone, or is empty if it does.
func (a *Allocator) shortage(ctx context.Context, node *corev1.Node, claim *resourceapi.ResourceClaim, request resourceapi.DeviceRequest) string {
	alone := &resourceapi.ResourceClaim{ObjectMeta: claim.ObjectMeta}
	alone.Spec.Devices.Requests = []resourceapi.DeviceRequest{*request.DeepCopy()}
	switch {
	case a.fits(ctx, node, a.taken, alone):
		return ""
	case request.Exactly == nil:
		return "has no alternative that fits"
	case request.Exactly.AllocationMode == resourceapi.DeviceAllocationModeAll:
		return "needs all the devices that match, and there are none or some are taken"
	}
	wanted, exactly := request.Exactly.Count, alone.Spec.Devices.Requests[0].Exactly
	count := func(taken sets.Set[structured.DeviceID]) int64 {
		for exactly.Count = 1; exactly.Count <= wanted && a.fits(ctx, node, taken, alone); {
			exactly.Count++
		}
		return exactly.Count - 1
	}
	free, matching := count(a.taken), count(nil)
	reason := fmt.Sprintf("needs %d of class %q, and %d that match are free", wanted, exactly.DeviceClassName, free)
	if matching > free {
		reason += "; other claims have more"
	}
	return reason
}

type classes []*resourceapi.DeviceClass

func (c classes) List() ([]*resourceapi.DeviceClass, error) { return c, nil }

func (c classes) Get(name string) (*resourceapi.DeviceClass, error) {
	if i := slices.IndexFunc(c, func(class *resourceapi.DeviceClass) bool { return class.Name == name }); i >= 0 {
		return c[i], nil
	}
	return nil, fmt.Errorf("there is no DeviceClass %q", name)
}

// Results returns the devices that a claim has been allocated.
func Results(claim *resourceapi.ResourceClaim) []resourceapi.DeviceRequestAllocationResult {
	if claim == nil || claim.Status.Allocation == nil {
		return nil
	}
	return claim.Status.Allocation.Devices.Results
}

// Immediate says whether a claim is to be allocated without waiting for a pod.
func Immediate(claim *resourceapi.ResourceClaim) bool {
	return claim.Annotations[v1alpha1.AllocateAnnotation] == v1alpha1.AllocateImmediately
}

// ClassNames returns the class of each request and subrequest of a claim, by its name in results.
func ClassNames(claim *resourceapi.ResourceClaim) map[string]string {
	names := map[string]string{}
	for _, request := range claim.Spec.Devices.Requests {
		if request.Exactly != nil {
			names[request.Name] = request.Exactly.DeviceClassName
		}
		for _, sub := range request.FirstAvailable {
			names[request.Name+"/"+sub.Name] = sub.DeviceClassName
		}
	}
	return names
}

// BuiltInClasses returns the DeviceClasses that the chart installs.
func BuiltInClasses() (all []*resourceapi.DeviceClass) {
	for _, class := range [][2]string{{v1alpha1.DiskClass, "disk"}, {v1alpha1.DeviceClass, "device"}} {
		expression := fmt.Sprintf(`device.driver == %q && device.attributes[%[1]q].kind == %q`, v1alpha1.DRADriverName, class[1])
		all = append(all, &resourceapi.DeviceClass{
			ObjectMeta: metav1.ObjectMeta{Name: class[0]},
			Spec:       resourceapi.DeviceClassSpec{Selectors: []resourceapi.DeviceSelector{{CEL: &resourceapi.CELDeviceSelector{Expression: expression}}}},
		})
	}
	return all
}
