package podspec

import (
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/validate/content"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"berth.io/berth/internal/model/podspec/check"
)

// The downward API's fields, besides single labels and annotations.
const (
	variableFields = `metadata.name metadata.namespace metadata.uid spec.nodeName spec.serviceAccountName
		status.hostIP status.hostIPs status.podIP status.podIPs`
	fileFields = "metadata.name metadata.namespace metadata.uid metadata.labels metadata.annotations"
)

func (v *validator) environment(c *corev1.Container, path *field.Path) {
	for i, env := range c.Env {
		at := path.Child("env").Index(i)
		v.Name(at.Child("name"), env.Name, validation.IsRelaxedEnvVarName)
		if env.ValueFrom != nil {
			v.Forbid(at.Child("valueFrom"), env.Value != "", "cannot be set together with value; keep one")
			v.valueFrom(env.ValueFrom, at.Child("valueFrom"))
		}
	}
	for i, from := range c.EnvFrom {
		at := path.Child("envFrom").Index(i)
		v.Optional(at.Child("prefix"), from.Prefix, validation.IsRelaxedEnvVarName)
		v.ExactlyOne(at, "configMapRef secretRef", from.ConfigMapRef != nil, from.SecretRef != nil)
		if from.ConfigMapRef != nil {
			v.Name(at.Child("configMapRef", "name"), from.ConfigMapRef.Name, content.IsDNS1123Subdomain)
		}
		if from.SecretRef != nil {
			v.Name(at.Child("secretRef", "name"), from.SecretRef.Name, content.IsDNS1123Subdomain)
		}
	}
}

func (v *validator) valueFrom(from *corev1.EnvVarSource, path *field.Path) {
	if from.FileKeyRef != nil {
		return
	}
	v.ExactlyOne(path, "fieldRef resourceFieldRef configMapKeyRef secretKeyRef",
		from.FieldRef != nil, from.ResourceFieldRef != nil, from.ConfigMapKeyRef != nil, from.SecretKeyRef != nil)
	// spec.host is an old name for spec.nodeName.
	if ref := from.FieldRef; ref != nil && ref.FieldPath != "spec.host" {
		v.fieldRef(ref, path.Child("fieldRef"), variableFields)
	}
	if ref := from.ResourceFieldRef; ref != nil {
		v.resourceRef(ref, path.Child("resourceFieldRef"))
	}
	if ref := from.ConfigMapKeyRef; ref != nil {
		v.keyRef(ref.Name, ref.Key, path.Child("configMapKeyRef"))
	}
	if ref := from.SecretKeyRef; ref != nil {
		v.keyRef(ref.Name, ref.Key, path.Child("secretKeyRef"))
	}
}

func (v *validator) keyRef(name, key string, path *field.Path) {
	v.Name(path.Child("name"), name, content.IsDNS1123Subdomain)
	v.Name(path.Child("key"), key, validation.IsConfigMapKey)
}

func (v *validator) fieldRef(ref *corev1.ObjectFieldSelector, path *field.Path, allowed string) {
	check.OneOf(&v.List, path.Child("apiVersion"), &ref.APIVersion, "v1")
	at := path.Child("fieldPath")
	open, closed := strings.CutSuffix(ref.FieldPath, "']")
	switch name, key, _ := strings.Cut(open, "['"); {
	case closed && name == "metadata.labels":
		v.Format(at, key, content.IsLabelKey)
	case closed && name == "metadata.annotations":
		v.Format(at, strings.ToLower(key), content.IsLabelKey)
	case !lists(allowed, ref.FieldPath):
		v.Add(field.NotSupported(at, ref.FieldPath, append(strings.Fields(allowed), "metadata.labels['KEY']", "metadata.annotations['KEY']")))
	}
}

func (v *validator) resourceRef(ref *corev1.ResourceFieldSelector, path *field.Path) {
	side, name, _ := strings.Cut(ref.Resource, ".")
	if !lists("limits requests", side) || !strings.HasPrefix(name, corev1.ResourceHugePagesPrefix) {
		check.OneOf(&v.List, path.Child("resource"), &ref.Resource,
			"limits.cpu", "limits.memory", "limits.ephemeral-storage", "requests.cpu", "requests.memory", "requests.ephemeral-storage")
	}
	divisors := "1 1k 1M 1G 1T 1P 1E 1Ki 1Mi 1Gi 1Ti 1Pi 1Ei"
	if name == "cpu" {
		divisors = "1m 1"
	}
	if divisor := ref.Divisor.DeepCopy(); !divisor.IsZero() {
		check.OneOf(&v.List, path.Child("divisor"), new(divisor.String()), strings.Fields(divisors)...)
	}
}
