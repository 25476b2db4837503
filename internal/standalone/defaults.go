package standalone

import (
	"fmt"
	"path/filepath"
	"runtime"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
	"k8s.io/utils/ptr"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/standalone/store"
)

// DefaultName is that of the Pool and the StorageClass which exist unasked.
const DefaultName = "default"

const defaultClassAnnotation = "storageclass.kubernetes.io/is-default-class"

// Machine is the one node, as manifests see it.
type Machine struct {
	Root string
	Name string
	// Labels adds to those that every node has.
	Labels map[string]string
	// Allocatable is the CPU, memory and huge pages that pods may request, if it is known.
	Allocatable corev1.ResourceList
	// Cgroups says that pods are in cgroups.
	Cgroups bool
}

func (m Machine) node() *corev1.Node {
	return &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: m.Name, Labels: labels.Merge(labels.Set{
		corev1.LabelHostname: m.Name, corev1.LabelOSStable: runtime.GOOS, corev1.LabelArchStable: runtime.GOARCH, v1alpha1.TopologyKey: m.Name,
	}, m.Labels)}}
}

// suits says why a pod's node name, selector or affinity rules this machine out.
func (m Machine) suits(pod *corev1.Pod) error {
	if name := pod.Spec.NodeName; name != "" && name != m.Name {
		return fmt.Errorf("the pod is for node %q, and this is %q; remove nodeName, or use --node-name", name, m.Name)
	}
	node := m.node()
	matches, err := nodeaffinity.GetRequiredNodeAffinity(pod).Match(node)
	if err == nil && !matches {
		err = fmt.Errorf("the pod's nodeSelector or affinity does not match this node's labels (%s); remove it, or use --node-labels", labels.Set(node.Labels))
	}
	return err
}

// withDefaults adds the default Pool and StorageClass, unless others have their names.
func (m Machine) withDefaults(objects store.Objects) store.Objects {
	all := objects.With()
	for _, object := range (store.Items{
		&v1alpha1.Pool{
			TypeMeta:   metav1.TypeMeta{APIVersion: v1alpha1.GroupVersion.String(), Kind: "Pool"},
			ObjectMeta: metav1.ObjectMeta{Name: DefaultName},
			Spec:       v1alpha1.PoolSpec{File: &v1alpha1.FilePool{Directory: filepath.Join(m.Root, "pool")}},
		},
		&storagev1.StorageClass{
			ObjectMeta:  metav1.ObjectMeta{Name: DefaultName},
			Provisioner: v1alpha1.CSIDriverName, Parameters: map[string]string{v1alpha1.PoolParameter: DefaultName},
			VolumeBindingMode: new(storagev1.VolumeBindingWaitForFirstConsumer), AllowVolumeExpansion: new(true),
		},
	}) {
		if all.At(manifest.KeyOf(object)) == nil {
			all.Put(object)
		}
	}
	return all
}

// Selected says whether the Pool applies to the machine.
func (m Machine) Selected(pool *v1alpha1.Pool) bool {
	selector, err := metav1.LabelSelectorAsSelector(pool.Spec.NodeSelector)
	return pool.Spec.NodeSelector == nil || err == nil && selector.Matches(labels.Set(m.node().Labels))
}

// pools returns the Pools among objects that apply to the machine. The default
// one gives way to any that has its directory.
func (m Machine) pools(objects store.Objects) (pools []v1alpha1.Pool) {
	for _, pool := range store.List[*v1alpha1.Pool](m.withDefaults(objects)) {
		if m.Selected(pool) {
			pools = append(pools, *pool)
		}
	}
	if _, own := store.Get[*v1alpha1.Pool](objects, "", DefaultName); !own && slices.ContainsFunc(pools, func(p v1alpha1.Pool) bool {
		return p.Name != DefaultName && p.Spec.File != nil && filepath.Clean(p.Spec.File.Directory) == filepath.Join(m.Root, "pool")
	}) {
		pools = slices.DeleteFunc(pools, func(p v1alpha1.Pool) bool { return p.Name == DefaultName })
	}
	return pools
}

// classOf returns the class that a claim names, or else the newest that is marked
// as the default, or else berth's own.
func (m Machine) classOf(claim *corev1.PersistentVolumeClaim, objects store.Objects) (*storagev1.StorageClass, error) {
	name := ptr.Deref(claim.Spec.StorageClassName, "")
	if name == "" {
		name = DefaultName
		for _, class := range store.List[*storagev1.StorageClass](objects) {
			if class.Annotations[defaultClassAnnotation] == "true" {
				name = class.Name
			}
		}
	}
	class, ok := store.Get[*storagev1.StorageClass](m.withDefaults(objects), "", name)
	if !ok {
		return nil, fmt.Errorf("claim %q: StorageClass %q does not exist", claim.Name, name)
	}
	return class, nil
}
