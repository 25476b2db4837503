package scheduler

import (
	"cmp"
	"fmt"
	"maps"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/resourceversion"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/component-helpers/storage/volume"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model/nodecapacity"
	"berth.io/berth/internal/model/placement"
)

// claim is a PersistentVolumeClaim of one UID, and its reservation.
type claim struct {
	object *corev1.PersistentVolumeClaim
	terms
	// holders are the pods that have reserved it on heldOn, until the API says where it goes.
	holders sets.Set[types.UID]
	heldOn  string
}

// terms is all about a claim that decides where its pods can go.
type terms struct {
	// demand has no Name unless the claim is berth's, and valid.
	demand placement.Demand
	// problem says why a claim cannot be placed.
	problem string
	// node is the name of the node that it is charged to, if any.
	node string
}

func keyOf(object *corev1.PersistentVolumeClaim) types.NamespacedName {
	return types.NamespacedName{Namespace: object.Namespace, Name: object.Name}
}

func selectedNode(object *corev1.PersistentVolumeClaim) string {
	return object.Annotations[volume.AnnSelectedNode]
}

func (c *claim) bound() bool { return c.object.Spec.VolumeName != "" }

func (b *Book) recordClaim(object *corev1.PersistentVolumeClaim, exists bool) {
	key := keyOf(object)
	c := b.claims[key]
	if c != nil && (!exists || c.object.UID != object.UID) {
		delete(b.claims, key)
		b.copies.Delete(c)
		b.amend(c, terms{})
		c = nil
	}
	switch {
	case !exists:
		return
	case c == nil:
		c = &claim{object: object}
		b.claims[key] = c
		b.waiting.claimChanged(key)
	case older(object, c.object):
		return
	}
	if selected := selectedNode(object); object.Spec.VolumeName != "" || selected != "" && selected != selectedNode(c.object) {
		c.holders, c.heldOn = nil, ""
	}
	if c.node == "" && c.object.Spec.VolumeName != object.Spec.VolumeName ||
		c.object.Annotations[v1alpha1.SpreadAnnotation] != object.Annotations[v1alpha1.SpreadAnnotation] {
		b.waiting.claimChanged(key)
	}
	if c.object = object; nodecapacity.IsCopy(object) && !c.bound() {
		b.copies.Insert(c)
	} else {
		b.copies.Delete(c)
	}
	b.review(c)
}

func older(a, b *corev1.PersistentVolumeClaim) bool {
	order, err := resourceversion.CompareResourceVersion(a.ResourceVersion, b.ResourceVersion)
	return err == nil && order < 0
}

// catchUp is Observe for a claim that was read ahead of the watch. It cannot
// bring back one that the watch has seen deleted.
func (b *Book) catchUp(object *corev1.PersistentVolumeClaim) {
	b.mu.Lock()
	defer b.unlock()
	if c := b.claims[keyOf(object)]; c != nil && c.object.UID == object.UID {
		b.recordClaim(object, true)
	}
}

func (b *Book) recordClass(class *storagev1.StorageClass, exists bool) {
	keep(b.classes, class.Name, class, exists)
	for _, c := range b.claims {
		if volume.GetPersistentVolumeClaimClass(c.object) == class.Name {
			b.review(c)
		}
	}
}

// review brings a claim's terms up to date with its object, class and holders.
func (b *Book) review(c *claim) {
	var now terms
	name := volume.GetPersistentVolumeClaimClass(c.object)
	switch class := b.classes[name]; {
	case class == nil && name != "":
		now.problem = fmt.Sprintf("claim %q: there is no StorageClass %q", c.object.Name, name)
	case class != nil && class.Provisioner == v1alpha1.CSIDriverName:
		var err error
		if now.demand, err = nodecapacity.Sources(maps.Values(b.volumes)).Demand(c.object, class); err != nil {
			now.problem = err.Error()
		}
	}
	// A claim that is bound to a volume made for another takes no space.
	if now.demand.Name != "" && (!c.bound() || c.object.Spec.VolumeName == now.demand.Name) {
		now.node = cmp.Or(selectedNode(c.object), c.heldOn)
	}
	b.amend(c, now)
}

func (b *Book) amend(c *claim, now terms) {
	old := c.terms
	if c.terms = now; old != now {
		b.waiting.claimChanged(keyOf(c.object))
	}
	if old.node != "" && old.node != now.node {
		delete(b.node(old.node).claims, c.object.UID)
		b.refresh(old.node)
	}
	if now.node != "" {
		b.node(now.node).claims[c.object.UID] = c
		b.refresh(now.node)
	}
}

func (b *Book) hold(c *claim, pod types.UID, node string) {
	if c.holders == nil {
		c.holders = sets.New[types.UID]()
	}
	c.holders.Insert(pod)
	c.heldOn = node
	b.review(c)
}

func (b *Book) release(c *claim, pod types.UID, node string) {
	if b.claims[keyOf(c.object)] != c || c.heldOn != node {
		return
	}
	if c.holders.Delete(pod); len(c.holders) == 0 {
		c.heldOn = ""
		b.review(c)
	}
}

// heldBy returns the claims for which only the book knows of a pod's reservation.
func (b *Book) heldBy(unbound *Claims) (keys []types.NamespacedName) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, p := range unbound.parts {
		for _, c := range p.claims {
			if c.holders.Has(p.pod) && selectedNode(c.object) == "" {
				keys = append(keys, keyOf(c.object))
			}
		}
	}
	return keys
}
