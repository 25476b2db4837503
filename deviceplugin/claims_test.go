//go:build root

package deviceplugin_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/types"
	draapi "k8s.io/kubelet/pkg/apis/dra/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/testbed"
)

// claimFiles keeps ResourceClaims in a directory, where an agent in another process finds them.
type claimFiles string

func (dir claimFiles) path(name string) string { return filepath.Join(string(dir), name+".claim") }

func (dir claimFiles) ResourceClaim(_ context.Context, _, name string) (claim *resourceapi.ResourceClaim, _ error) {
	text, err := os.ReadFile(dir.path(name))
	if err != nil {
		return nil, err
	}
	return claim, json.Unmarshal(text, &claim)
}

func (claimFiles) ConfigMap(context.Context, string, string) (*corev1.ConfigMap, error) {
	return nil, os.ErrNotExist
}

// allocate gives the tenant's claim any disks at all, as a scheduler with a stale view might.
func (n tenant) allocate(count int) (ids []model.DiskID, _ error) {
	claim := new(resourceapi.ResourceClaim)
	claim.Namespace, claim.Name, claim.UID = "default", n.name, types.UID(n.name)
	claim.Status.ReservedFor = []resourceapi.ResourceClaimConsumerReference{{Resource: "pods", UID: claim.UID}}
	claim.Status.Allocation = new(resourceapi.AllocationResult)
	for _, i := range n.random.Perm(len(n.disks))[:count] {
		id := model.DiskID("loop:" + n.disks[i].File)
		ids = append(ids, id)
		claim.Status.Allocation.Devices.Results = append(claim.Status.Allocation.Devices.Results,
			resourceapi.DeviceRequestAllocationResult{Request: "disks", Driver: v1alpha1.DRADriverName, Pool: n.config.NodeID, Device: id.Short()})
	}
	text, err := json.Marshal(claim)
	if err != nil {
		return nil, err
	}
	return ids, os.WriteFile(claimFiles(n.dir).path(n.name), text, 0o600)
}

func (n tenant) claims() []*draapi.Claim {
	return []*draapi.Claim{{Namespace: "default", Name: n.name, Uid: n.name}}
}

func refusal(text string) error {
	if text == "" {
		return nil
	}
	return errors.New(text)
}

func (n tenant) prepare() error {
	ctx, cancel := context.WithTimeout(n.t.Context(), 200*time.Millisecond)
	defer cancel()
	reply, err := n.dra.NodePrepareResources(ctx, &draapi.NodePrepareResourcesRequest{Claims: n.claims()})
	return errors.Join(err, refusal(reply.GetClaims()[n.name].GetError()))
}

func (n tenant) unprepare() error {
	reply, err := n.dra.NodeUnprepareResources(n.t.Context(), &draapi.NodeUnprepareResourcesRequest{Claims: n.claims()})
	return errors.Join(err, refusal(reply.GetClaims()[n.name].GetError()))
}

// resourceClaim is a pod with a claim. One that loses is replaced by a new pod and claim.
func (n tenant) resourceClaim() {
	ending := n.random.IntN(3)
	var ids []model.DiskID
	directory := func() string { return filepath.Join(n.config.KubeletDir, "pods", n.name) }
	name, attempt := n.name, 0
	n.retry(func() (err error) {
		attempt++
		n.name = fmt.Sprint(name, "-", attempt)
		check(n.t, os.MkdirAll(directory(), 0o750))
		if ids, err = n.allocate(1 + n.random.IntN(2)); err == nil && n.prepare() != nil {
			err = n.prepare() // A grant outlives a call that gave up.
		}
		if err != nil {
			testbed.Eventually(n.t, n.unprepare)
			check(n.t, os.Remove(directory()))
		}
		return err
	})
	var disks []*testbed.Disk
	n.retry(n.prepare)
	for _, id := range ids {
		disks = append(disks, n.diskAt(n.t, filepath.Join(n.config.Root, "disks", id.Short())))
	}
	n.moveIn(disks...)
	n.retry(n.prepare)
	switch ending {
	case 0: // The kubelet unprepares a force-deleted pod that is still ending.
		n.retry(n.unprepare)
		n.linger()
	case 1: // Even its directory goes while it has the disks open.
		for _, d := range disks {
			open, err := os.Open(d.Path)
			check(n.t, err)
			defer open.Close()
		}
		n.retry(n.unprepare)
		check(n.t, os.Remove(directory()))
		n.linger()
		n.moveOut(disks...)
		return
	}
	n.moveOut(disks...)
	n.retry(n.unprepare)
	check(n.t, os.Remove(directory()))
}
