package scheduler

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/nodecapacity"
	"berth.io/berth/internal/model/placement"
)

// afterWaiting is the free share of a node where the pod would have to wait for a disk.
const afterWaiting = -1

var (
	errClaimsUnsettled = errors.New("waits until the whole disks that claims were promised on the node have been taken")
	errLimitsUnsettled = errors.New("waits until the whole disks that pods were promised by limit on the node have been taken")
)

// fit returns the percentage of its pools that the part leaves free on a node.
func (p *part) fit(node string, v *view) (free int, err error) {
	for _, placed := range p.placed {
		if placed.node != node {
			return 0, fmt.Errorf("claim %q is being provisioned on node %q", placed.claim, placed.node)
		}
	}
	if err := p.awaitOtherDoors(v); err != nil || !p.wantsCapacity() {
		return 100, err
	}
	if v.silence != "" {
		return 0, errors.New(v.silence)
	}
	if free, err = p.query.Score(v.capacity); err != nil {
		if !p.fitsReturning(v) {
			return 0, v.explain(err)
		}
		free = afterWaiting
	}
	return free, p.awaitDoors(v)
}

// fitsReturning says whether the part fits if the pod waits on the node for the
// disks by limit that are on their way back.
func (p *part) fitsReturning(v *view) bool {
	if len(p.request.Disks) == 0 || len(v.returning)+len(p.freed) == 0 {
		return false
	}
	rest := p.request
	rest.Disks = maps.Clone(rest.Disks)
	for name := range rest.Disks {
		if pool, _ := v.capacity.Pool(name); pool.Problem == "" && slices.Contains(pool.Via, v1alpha1.DoorDevicePlugin) {
			rest.Disks[name] -= min(rest.Disks[name], max(0, v.returning[name]+p.freed[name]))
		}
	}
	_, err := placement.Fit(v.capacity, rest)
	return err == nil
}

// awaitDoors lets one door at a time have unsettled whole disks on a node. The
// agent and the kubelet each choose disks, and could choose the same.
func (p *part) awaitDoors(v *view) error {
	if v.claimsUnsettled && len(p.request.Disks) > 0 {
		return errClaimsUnsettled
	}
	wantsWhole := func(d placement.Demand) bool {
		pool, _ := v.capacity.Pool(d.Pool)
		return pool.Kind == placement.Whole
	}
	if v.limitsUnsettled && slices.ContainsFunc(p.request.Claims, wantsWhole) {
		return errLimitsUnsettled
	}
	if v.devicesUnsettled && (len(p.request.Disks) > 0 || slices.ContainsFunc(p.request.Claims, wantsWhole)) {
		return errDevicesUnsettled
	}
	return nil
}

// explain says where space that the node still reports as free has gone.
func (v *view) explain(err error) error {
	if misfit, ok := errors.AsType[*placement.Misfit](err); ok && misfit.MissingBytes > 0 && v.promised[misfit.Pool] > 0 {
		return fmt.Errorf("%w; %s is reserved for other claims", err, units.Bytes(v.promised[misfit.Pool]))
	}
	return err
}

// reachable refuses a node that is not the one of each volume.
func reachable(volumes []*corev1.PersistentVolume, node *corev1.Node) error {
	for _, pv := range volumes {
		if home := model.NodeOf(pv); home != "" && home != nodecapacity.NodeID(node) {
			return fmt.Errorf("volume %q is on node %q", pv.Name, home)
		}
	}
	return nil
}
