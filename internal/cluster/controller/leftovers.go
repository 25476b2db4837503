package controller

import (
	"context"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model/nodecapacity"
)

// callPatience is how long a Volume is left for the provisioner's own call to come for it.
const callPatience = 10 * time.Second

// tidy finishes with a Volume that no CSI call is going to.
func (c *controller) tidy(ctx context.Context, name string) error {
	v := c.volumes.Get(name)
	switch {
	case v == nil:
		return nil
	case v.Status.Phase == v1alpha1.VolumeErased:
		if v.Spec.Erase && (c.awaited(name) || v.Spec.Standby != nil) {
			return nil
		}
		return c.Client.Volumes.Delete(ctx, v)
	case v.Status.Phase == v1alpha1.VolumeRefused:
		if c.tooSoon(v) {
			return nil
		}
		return c.discard(ctx, v)
	case v.Spec.Published || v.Spec.Erase || v.Spec.Forgotten:
		return nil
	case v.Spec.Snapshot != nil:
		return c.tidySnapshot(ctx, v)
	case v.Spec.ClaimName == "" || len(c.persistent.Indexed(name)) > 0:
		return nil
	}
	claim := c.claims.Get(v.Spec.ClaimNamespace + "/" + v.Spec.ClaimName)
	if !wants(claim, v) {
		return c.collect(ctx, v)
	}
	return c.selectNode(ctx, claim, v)
}

// awaited says whether a call is waiting to hear that a volume is erased, or the provisioner has yet to make one.
func (c *controller) awaited(name string) bool {
	_, calling := c.deleting.Load(name)
	return calling || slices.ContainsFunc(c.persistent.Indexed(name), func(pv *corev1.PersistentVolume) bool {
		return released(pv) && pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimDelete
	})
}

// tooSoon says whether a call may still come for the Volume, and if so looks again later.
func (c *controller) tooSoon(v *v1alpha1.Volume) bool {
	left := time.Until(v.CreationTimestamp.Add(callPatience))
	if left > 0 {
		c.leftovers.AddAfter(v.Name, left)
	}
	return left > 0
}

func wants(claim *corev1.PersistentVolumeClaim, v *v1alpha1.Volume) bool {
	return claim != nil && nodecapacity.VolumeName(claim) == v.Name && (claim.Spec.VolumeName == "" || claim.Spec.VolumeName == v.Name)
}

// collect erases a volume that was never published, once the server confirms
// that it has neither claim nor PersistentVolume.
func (c *controller) collect(ctx context.Context, v *v1alpha1.Volume) error {
	claim, err := c.Client.Claims.In(v.Spec.ClaimNamespace).Find(ctx, v.Spec.ClaimName)
	if err != nil || wants(claim, v) {
		return err
	}
	if persistent, err := c.Client.PersistentVolumes.Find(ctx, v.Name); err != nil || persistent != nil {
		return err
	}
	v = v.DeepCopy()
	v.Spec.Erase = true
	_, err = c.Client.Volumes.Update(ctx, v)
	return kube.IgnoreNotFound(err)
}

// selectNode names the node for a claim that got its volume along with another of its
// pod's, if the scheduler has not. That volume is then charged against the
// node, so no scheduler that goes by capacity would choose the node again.
func (c *controller) selectNode(ctx context.Context, claim *corev1.PersistentVolumeClaim, v *v1alpha1.Volume) error {
	nodes := c.nodes.Indexed(v.Spec.Node)
	if v.Spec.Group == nil || v.Status.Phase != v1alpha1.VolumeReady || claim.Annotations[selectedNode] != "" || len(nodes) != 1 || c.tooSoon(v) {
		return nil
	}
	return kube.IgnoreNotFound(c.Client.Claims.Annotate(ctx, claim, selectedNode, nodes[0].Name))
}
