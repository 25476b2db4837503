package manifest

import (
	"maps"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/utils/ptr"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/model/snapshot"
)

// need is a reference to an object that must exist.
type need struct {
	target Key
	path   *field.Path
	keys   []neededKey
	// textOnly is set for variables, which cannot come from binaryData.
	textOnly bool
}

type neededKey struct {
	name string
	path *field.Path
}

type needs struct {
	namespace string
	list      []need
}

func needsOf(object Object) []need {
	n, spec := needs{namespace: object.GetNamespace()}, field.NewPath("spec")
	var claimTemplates []corev1.PersistentVolumeClaim
	switch object := object.(type) {
	case *corev1.Pod:
		n.pod(&object.Spec, spec, nil)
	case *corev1.PersistentVolumeClaim:
		n.claim(&object.Spec, spec)
	case *storagev1.StorageClass:
		if pool := object.Parameters[v1alpha1.PoolParameter]; pool != "" && object.Provisioner == v1alpha1.CSIDriverName {
			n.global("Pool", pool, field.NewPath("parameters").Key(v1alpha1.PoolParameter))
		}
	case *snapshot.VolumeSnapshotClass:
		if pool := object.Pool(); pool != "" {
			n.global("Pool", pool, field.NewPath("parameters").Key(v1alpha1.PoolParameter))
		}
	case *snapshot.VolumeGroupSnapshotClass:
		if pool := object.ForMembers().Pool(); pool != "" {
			n.global("Pool", pool, field.NewPath("parameters").Key(v1alpha1.PoolParameter))
		}
	case *snapshot.VolumeGroupSnapshot:
		if class := object.Spec.VolumeGroupSnapshotClassName; class != "" {
			n.global("VolumeGroupSnapshotClass", class, spec.Child("volumeGroupSnapshotClassName"))
		}
	case *v1alpha1.SnapshotPolicy:
		if class := object.Spec.VolumeSnapshotClassName; class != "" {
			n.global("VolumeSnapshotClass", class, spec.Child("volumeSnapshotClassName"))
		}
	case *v1alpha1.BackupPolicy:
		n.list = append(n.list, need{target: Key{"Secret", object.Spec.SecretRef.Namespace, object.Spec.SecretRef.Name}, path: spec.Child("secretRef")})
		if pool := object.Spec.SnapshotPool; pool != "" {
			n.global("Pool", pool, spec.Child("snapshotPool"))
		}
	case *v1alpha1.Backup:
		if policy := object.Spec.Policy; policy != "" {
			n.global("BackupPolicy", policy, spec.Child("policy"))
		}
	case *snapshot.VolumeSnapshot:
		if class := object.Spec.VolumeSnapshotClassName; class != "" {
			n.global("VolumeSnapshotClass", class, spec.Child("volumeSnapshotClassName"))
		}
	case *appsv1.StatefulSet:
		claimTemplates = object.Spec.VolumeClaimTemplates
		for i := range claimTemplates {
			n.claim(&claimTemplates[i].Spec, spec.Child("volumeClaimTemplates").Index(i).Child("spec"))
		}
	}
	if template, path := templateOf(object); template != nil {
		n.pod(&template.Spec, path.Child("spec"), claimTemplates)
	}
	n.devices(object)
	return n.list
}

func (n *needs) global(kind, name string, path *field.Path) {
	n.list = append(n.list, need{target: Key{Kind: kind, Name: name}, path: path})
}

func (n *needs) local(kind, name string, optional *bool, detail need) {
	if !ptr.Deref(optional, false) {
		detail.target = Key{kind, n.namespace, name}
		n.list = append(n.list, detail)
	}
}

func (n *needs) claim(spec *corev1.PersistentVolumeClaimSpec, path *field.Path) {
	if class := ptr.Deref(spec.StorageClassName, ""); class != "" {
		n.global("StorageClass", class, path.Child("storageClassName"))
	}
}

// pod passes over image pull secrets, whose absence Kubernetes tolerates, and
// volumes that a claim template replaces.
func (n *needs) pod(spec *corev1.PodSpec, path *field.Path, claimTemplates []corev1.PersistentVolumeClaim) {
	for i, v := range spec.Volumes {
		if !slices.ContainsFunc(claimTemplates, func(c corev1.PersistentVolumeClaim) bool { return c.Name == v.Name }) {
			n.volume(v.VolumeSource, path.Child("volumes").Index(i))
		}
	}
	if class := spec.RuntimeClassName; class != nil {
		n.global("RuntimeClass", *class, path.Child("runtimeClassName"))
	}
	n.resourceClaims(spec, path)
	for c, at := range podspec.Containers(spec, path) {
		n.environment(c, at)
		for _, name := range slices.Sorted(maps.Keys(c.Resources.Limits)) {
			if pool, ok := strings.CutPrefix(string(name), v1alpha1.DiskResourcePrefix); ok {
				n.global("Pool", pool, at.Child("resources", "limits").Key(string(name)))
			}
			if class, ok := podspec.DeviceClassOf(name); ok && class != v1alpha1.DiskClass && class != v1alpha1.DeviceClass {
				n.global("DeviceClass", class, at.Child("resources", "limits").Key(string(name)))
			}
		}
	}
}

func (n *needs) environment(c *corev1.Container, path *field.Path) {
	for i, from := range c.EnvFrom {
		at := path.Child("envFrom").Index(i)
		if ref := from.ConfigMapRef; ref != nil {
			n.local("ConfigMap", ref.Name, ref.Optional, need{path: at.Child("configMapRef", "name")})
		}
		if ref := from.SecretRef; ref != nil {
			n.local("Secret", ref.Name, ref.Optional, need{path: at.Child("secretRef", "name")})
		}
	}
	variable := func(key string, at *field.Path) need {
		return need{path: at.Child("name"), keys: []neededKey{{key, at.Child("key")}}, textOnly: true}
	}
	for i, env := range c.Env {
		from, at := ptr.Deref(env.ValueFrom, corev1.EnvVarSource{}), path.Child("env").Index(i).Child("valueFrom")
		if ref := from.ConfigMapKeyRef; ref != nil {
			n.local("ConfigMap", ref.Name, ref.Optional, variable(ref.Key, at.Child("configMapKeyRef")))
		}
		if ref := from.SecretKeyRef; ref != nil {
			n.local("Secret", ref.Name, ref.Optional, variable(ref.Key, at.Child("secretKeyRef")))
		}
	}
}

func (n *needs) volume(v corev1.VolumeSource, path *field.Path) {
	switch {
	case v.ConfigMap != nil:
		n.local("ConfigMap", v.ConfigMap.Name, v.ConfigMap.Optional, files(v.ConfigMap.Items, path.Child("configMap"), "name"))
	case v.Secret != nil:
		n.local("Secret", v.Secret.SecretName, v.Secret.Optional, files(v.Secret.Items, path.Child("secret"), "secretName"))
	case v.PersistentVolumeClaim != nil:
		n.local("PersistentVolumeClaim", v.PersistentVolumeClaim.ClaimName, nil, need{path: path.Child("persistentVolumeClaim", "claimName")})
	case v.Ephemeral != nil && v.Ephemeral.VolumeClaimTemplate != nil:
		n.claim(&v.Ephemeral.VolumeClaimTemplate.Spec, path.Child("ephemeral", "volumeClaimTemplate", "spec"))
	case v.Projected != nil:
		for i, source := range v.Projected.Sources {
			at := path.Child("projected", "sources").Index(i)
			if ref := source.ConfigMap; ref != nil {
				n.local("ConfigMap", ref.Name, ref.Optional, files(ref.Items, at.Child("configMap"), "name"))
			}
			if ref := source.Secret; ref != nil {
				n.local("Secret", ref.Name, ref.Optional, files(ref.Items, at.Child("secret"), "name"))
			}
		}
	}
}

func files(items []corev1.KeyToPath, path *field.Path, nameField string) need {
	n := need{path: path.Child(nameField)}
	for i, item := range items {
		n.keys = append(n.keys, neededKey{item.Key, path.Child("items").Index(i).Child("key")})
	}
	return n
}
