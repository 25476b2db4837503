package member

import (
	"crypto/sha256"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/kubelet/internal/lifecycle"
)

func podReference(pod *corev1.Pod) reference { return reference{podKind, "", string(pod.UID)} }

func tokenReference(pod *corev1.Pod, p *corev1.ServiceAccountTokenProjection) reference {
	return reference{tokenKind, string(pod.UID), fmt.Sprintf("%d-%.16x", ptr.Deref(p.ExpirationSeconds, 0), sha256.Sum256([]byte(p.Audience)))}
}

// references is a set of what pods name.
type references map[reference]bool

func referencesOf(pod *corev1.Pod) references {
	all := references{podReference(pod): true, {servicesKind, "", pod.Namespace}: true, {servicesKind, "", apiService}: true}
	if class := pod.Spec.RuntimeClassName; class != nil {
		all[reference{runtimeKind, "", *class}] = true
	}
	all[reference{tokenKind, string(pod.UID), ""}] = true // It stands for all the pod's tokens, those for CSI drivers too.
	for _, secret := range pod.Spec.ImagePullSecrets {
		all[reference{secretKind, pod.Namespace, secret.Name}] = true
	}
	for _, name := range podspec.ClaimNames(pod) {
		all[reference{claimKind, pod.Namespace, name}] = true
	}
	for _, claim := range pod.Spec.ResourceClaims {
		all[reference{deviceClaimKind, pod.Namespace, ptr.Deref(claim.ResourceClaimName, "")}] = true
	}
	for _, claim := range pod.Status.ResourceClaimStatuses {
		all[reference{deviceClaimKind, pod.Namespace, ptr.Deref(claim.ResourceClaimName, "")}] = true
	}
	if status := pod.Status.ExtendedResourceClaimStatus; status != nil {
		all[reference{deviceClaimKind, pod.Namespace, status.ResourceClaimName}] = true
	}
	for _, c := range lifecycle.AllContainers(pod) {
		all.addVariables(pod.Namespace, c.EnvFrom, c.Env)
	}
	for i := range pod.Spec.Volumes {
		all.addVolume(pod, &pod.Spec.Volumes[i])
	}
	return all
}

func (r references) addVariables(namespace string, sources []corev1.EnvFromSource, variables []corev1.EnvVar) {
	for _, from := range sources {
		if from.ConfigMapRef != nil {
			r[reference{configMapKind, namespace, from.ConfigMapRef.Name}] = true
		} else if from.SecretRef != nil {
			r[reference{secretKind, namespace, from.SecretRef.Name}] = true
		}
	}
	for _, variable := range variables {
		if from := ptr.Deref(variable.ValueFrom, corev1.EnvVarSource{}); from.ConfigMapKeyRef != nil {
			r[reference{configMapKind, namespace, from.ConfigMapKeyRef.Name}] = true
		} else if from.SecretKeyRef != nil {
			r[reference{secretKind, namespace, from.SecretKeyRef.Name}] = true
		}
	}
}

func (r references) addVolume(pod *corev1.Pod, v *corev1.Volume) {
	switch {
	case v.ConfigMap != nil:
		r[reference{configMapKind, pod.Namespace, v.ConfigMap.Name}] = true
	case v.Secret != nil:
		r[reference{secretKind, pod.Namespace, v.Secret.SecretName}] = true
	case v.CSI != nil && v.CSI.NodePublishSecretRef != nil:
		r[reference{secretKind, pod.Namespace, v.CSI.NodePublishSecretRef.Name}] = true
	}
	for _, source := range ptr.Deref(v.Projected, corev1.ProjectedVolumeSource{}).Sources {
		switch {
		case source.ConfigMap != nil:
			r[reference{configMapKind, pod.Namespace, source.ConfigMap.Name}] = true
		case source.Secret != nil:
			r[reference{secretKind, pod.Namespace, source.Secret.Name}] = true
		}
	}
}

// addBound adds the volume of a claim, and the Secrets for its driver, as far as the copies tell.
func (r references) addBound(c *copies, of reference) {
	claim, _ := get[*corev1.PersistentVolumeClaim](c, of)
	if claim == nil || claim.Spec.VolumeName == "" {
		return
	}
	bound := reference{volumeKind, "", claim.Spec.VolumeName}
	r[bound] = true
	if volume, _ := get[*corev1.PersistentVolume](c, bound); volume != nil && volume.Spec.CSI != nil {
		source := volume.Spec.CSI
		for _, secret := range []*corev1.SecretReference{source.NodeStageSecretRef, source.NodePublishSecretRef, source.NodeExpandSecretRef} {
			if secret != nil {
				r[reference{secretKind, secret.Namespace, secret.Name}] = true
			}
		}
	}
}
