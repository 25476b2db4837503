package member

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"runtime"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/internal/kube"
)

// Registration is a node that its cluster knows.
type Registration struct {
	// Node is as it last was, if the server is away.
	Node *corev1.Node

	config Config
	copies *copies
	away   bool
}

// Register makes the Node if there is none. It waits for the server only if the
// node has never been registered, and then fails if that is refused.
func Register(ctx context.Context, c Config) (_ *Registration, refusal error) {
	r := &Registration{config: c, copies: &copies{dir: c.Dir, log: c.Log, versions: map[string]string{}}}
	own := reference{nodeKind, "", c.Name}
	err := kube.Persist(ctx, c.Log, func() (err error) {
		asking, cancel := context.WithTimeout(ctx, serverTimeout)
		defer cancel()
		if r.Node, err = c.register(asking); err == nil {
			r.copies.warn(put(r.copies, own, "", r.Node))
			return nil
		}
		err = fmt.Errorf("register node %s: %w", c.Name, err)
		if apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) {
			return err
		}
		if r.Node, _ = get[*corev1.Node](r.copies, own); r.Node != nil {
			c.Log.Warn("going on without the API server", "error", err)
			r.away = true
			return nil
		}
		if apierrors.IsForbidden(err) || apierrors.IsInvalid(err) || apierrors.IsUnauthorized(err) {
			refusal, err = err, nil
		}
		return err
	})
	return r, errors.Join(err, refusal)
}

func (c Config) register(ctx context.Context) (*corev1.Node, error) {
	labels := map[string]string{corev1.LabelHostname: c.Name, corev1.LabelOSStable: runtime.GOOS, corev1.LabelArchStable: runtime.GOARCH}
	maps.Copy(labels, c.Labels)
	annotations := map[string]string{managedAttachAnnotation: "true"}
	node, err := c.Client.Nodes.Get(ctx, c.Name)
	if apierrors.IsNotFound(err) {
		return c.Client.Nodes.Create(ctx, &corev1.Node{
			ObjectMeta: metav1.ObjectMeta{Name: c.Name, Labels: labels, Annotations: annotations}, Spec: corev1.NodeSpec{Taints: c.Taints},
		})
	}
	if err != nil {
		return nil, err
	}
	return c.mark(ctx, node, labels, annotations)
}

// mark gives the Node these labels and annotations, besides those that it has.
func (c Config) mark(ctx context.Context, node *corev1.Node, labels, annotations map[string]string) (*corev1.Node, error) {
	next := node.DeepCopy()
	for key, value := range labels {
		metav1.SetMetaDataLabel(&next.ObjectMeta, key, value)
	}
	for key, value := range annotations {
		metav1.SetMetaDataAnnotation(&next.ObjectMeta, key, value)
	}
	if maps.Equal(next.Labels, node.Labels) && maps.Equal(next.Annotations, node.Annotations) {
		return node, nil
	}
	// An update from a stale copy would seem to change the taints, which is forbidden to a node, and no mere conflict.
	return next, c.Client.Nodes.Patch(ctx, node, map[string]any{"metadata": map[string]any{
		"resourceVersion": node.ResourceVersion, "labels": next.Labels, "annotations": next.Annotations,
	}})
}
