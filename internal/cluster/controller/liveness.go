package controller

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model/nodecapacity"
)

// hear notes a sign of life by this machine's clock, since nodes' clocks may be wrong.
func (c *controller) hear(nodeName string) { c.heartbeats.Store(nodeName, time.Now()) }

func (c *controller) leaseChanged(old, lease *coordinationv1.Lease) {
	if lease == nil || lease.Spec.HolderIdentity == nil || old != nil && old.ResourceVersion == lease.ResourceVersion {
		return
	}
	if nodeName := *lease.Spec.HolderIdentity; lease.Name == nodecapacity.LeaseName(nodeName) {
		c.hear(nodeName)
		if node := c.nodes.Get(nodeName); node != nil && (old == nil || silenceOf(old) != silenceOf(lease)) {
			c.livenessWork.Add(nodecapacity.NodeID(node))
		}
	}
}

func silenceOf(lease *coordinationv1.Lease) time.Duration {
	if lease == nil || lease.Spec.LeaseDurationSeconds == nil {
		return nodecapacity.DefaultSilence
	}
	return time.Duration(*lease.Spec.LeaseDurationSeconds) * time.Second
}

func hasBuiltinAgent(node *corev1.Node) bool {
	return node != nil && node.Labels[v1alpha1.BuiltinAgentLabel] != ""
}

func unreachable(node *corev1.Node) bool {
	return slices.ContainsFunc(node.Spec.Taints, func(taint corev1.Taint) bool { return taint.Key == corev1.TaintNodeUnreachable })
}

// checkLiveness marks a node that has gone silent. Its agent takes the mark off again.
func (c *controller) checkLiveness(ctx context.Context, id string) error {
	seen := c.storages.Get(id)
	if nodecapacity.Silence(seen) != "" {
		return nil
	}
	nodeName := seen.Status.NodeName
	limit := silenceOf(c.leases.Get(c.Namespace + "/" + nodecapacity.LeaseName(nodeName)))
	if node := c.nodes.Get(nodeName); hasBuiltinAgent(node) && !unreachable(node) {
		c.hear(nodeName) // NodeRestriction lets it write no Lease but the Node's.
	}
	heard, _ := c.heartbeats.LoadOrStore(nodeName, time.Now())
	if left := limit - time.Since(heard.(time.Time)); left > 0 {
		c.livenessWork.AddAfter(id, left)
		return nil
	}
	// The cache leaves out the owners of disks, which this write must keep.
	storage, err := c.Client.NodeStorages.Find(ctx, id)
	if err != nil || storage == nil {
		return err
	}
	nodecapacity.SetReady(&storage.Status, metav1.ConditionUnknown, "Silent", fmt.Sprintf("the node's berth agent has been silent for more than %v", limit))
	if _, err = c.Client.NodeStorages.UpdateStatus(ctx, storage); err == nil {
		c.Log.Warn("a node has gone silent, and gets no new volumes", "node", nodeName)
		c.livenessWork.AddAfter(id, limit)
	}
	return err
}

// nameHeir lets the agent of a node that has inherited an ID write that ID's
// objects. The admission policy knows an agent only by its node's name.
func (c *controller) nameHeir(ctx context.Context, id string) (err error) {
	var heir string
	if nodes := c.nodes.Indexed(id); len(nodes) == 1 && nodes[0].Name != id && c.nodes.Get(id) == nil {
		heir = nodes[0].Name
	}
	for _, v := range c.volumes.Indexed(id) {
		if v.Annotations[v1alpha1.HeirAnnotation] != heir {
			err = errors.Join(err, kube.IgnoreNotFound(c.Client.Volumes.Annotate(ctx, v, v1alpha1.HeirAnnotation, heir)))
		}
	}
	switch storage := c.storages.Get(id); {
	case storage == nil && heir != "":
		_, failed := c.Client.NodeStorages.Create(ctx, &v1alpha1.NodeStorage{
			ObjectMeta: metav1.ObjectMeta{Name: id, Annotations: map[string]string{v1alpha1.HeirAnnotation: heir}},
		})
		return errors.Join(err, failed)
	case storage != nil && storage.Annotations[v1alpha1.HeirAnnotation] != heir:
		return errors.Join(err, c.Client.NodeStorages.Annotate(ctx, storage, v1alpha1.HeirAnnotation, heir))
	}
	return err
}
