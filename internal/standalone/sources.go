package standalone

import (
	"context"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"

	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/standalone/routes"
	"berth.io/berth/internal/standalone/sendpod"
	"berth.io/berth/internal/standalone/store"
	"berth.io/berth/kubelet"
)

// sourceAnnotation says what keeps an object applied: a prefix, and a path or name.
// One that berth apply stored has none.
const (
	sourceAnnotation = "berth.io/source"
	fileSource       = "file:"
	sendPodSource    = "SendPod:"
)

func sourceOf(object manifest.Object) string { return object.GetAnnotations()[sourceAnnotation] }

// holdsData reports whether objects of a kind are, or lead to, lasting data.
// They have no source, so no source's removal takes them.
func holdsData(kind string) bool {
	return !Runs(kind) && !slices.Contains([]string{"ConfigMap", "Secret", "Service"}, kind)
}

// sourced marks the set's objects with the source that each document has, and returns them.
func sourced(set *manifest.Set, source func(manifest.Document) string) store.Items {
	for _, d := range set.Documents {
		if !holdsData(manifest.KeyOf(d.Object).Kind) {
			d.Object.SetAnnotations(labels.Merge(d.Object.GetAnnotations(), labels.Set{sourceAnnotation: source(d)}))
		}
	}
	return store.ItemsOf(set)
}

// checkOwner keeps each SendPod source's objects and everyone else's apart. Only
// berth apply and berth delete, which have no source, may touch any.
func checkOwner(old manifest.Object, source string) error {
	if old == nil || source == "" || holdsData(manifest.KeyOf(old).Kind) {
		return nil
	}
	if owner := sourceOf(old); owner != source && (strings.HasPrefix(owner, sendPodSource) || strings.HasPrefix(source, sendPodSource)) {
		return fmt.Errorf("%s %w", manifest.KeyOf(old), sendpod.ErrNotOwner)
	}
	return nil
}

// sendPod carries out one request. Requests take turns.
func (n *Node) sendPod(ctx context.Context, request sendpod.Request) error {
	n.sending.Lock()
	defer n.sending.Unlock()
	ctx = context.WithoutCancel(ctx)
	stored, deletion := n.store.Snapshot(), routes.Deletion{Source: sendPodSource + request.Source}
	for _, key := range request.Keys {
		if err := checkOwner(stored.At(key), deletion.Source); err != nil {
			return err
		}
	}
	switch {
	case request.Op == kubelet.RECONCILE:
		n.tell(kubelet.RECONCILE, slices.DeleteFunc(store.List[*corev1.Pod](stored), func(pod *corev1.Pod) bool {
			return !slices.Contains(request.Keys, manifest.KeyOf(pod))
		}))
		return nil
	case request.Stores():
		items := sourced(request.Set, func(manifest.Document) string { return deletion.Source })
		if err := n.Validate(request.Set, stored); err != nil {
			return err
		}
		if _, err := n.Apply(ctx, items); err != nil || request.Op != kubelet.SET {
			return err
		}
		for _, object := range stored.All() {
			if key := manifest.KeyOf(object); sourceOf(object) == deletion.Source && object.GetOwnerReferences() == nil && !slices.Contains(request.Keys, key) {
				deletion.Keys = append(deletion.Keys, key)
			}
		}
	default:
		deletion.Keys = request.Keys
	}
	deletion.Keys = slices.DeleteFunc(deletion.Keys, func(key manifest.Key) bool { return holdsData(key.Kind) })
	_, _, err := n.unstore(ctx, deletion)
	return err
}
