// Package environment works out a container's variables, and expands
// references to them. It never puts a variable's value in an error.
package environment

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/utils/ptr"

	"berth.io/berth/kubelet/internal/downward"
)

// The kernel's limits on one argument or NAME=value string of a new process, and on them all.
const (
	maxString  = 128 << 10
	maxStrings = 6 << 20
)

// Objects reads what variables refer to. A missing object is a NotFound error.
type Objects interface {
	ConfigMap(ctx context.Context, namespace, name string) (*corev1.ConfigMap, error)
	Secret(ctx context.Context, namespace, name string) (*corev1.Secret, error)
}

// Build returns the container's variables: those of the services, envFrom, then
// env, the later winning. The pod's status must already hold its own and its node's addresses.
func Build(ctx context.Context, objects Objects, pod *corev1.Pod, container *corev1.Container, allocatable corev1.ResourceList, services ...*corev1.Service) (Variables, error) {
	b := builder{objects: objects, pod: pod, container: container, allocatable: allocatable, read: map[source]map[string]string{}}
	for _, service := range services {
		b.variables.link(service)
	}
	for i, from := range container.EnvFrom {
		if err := b.addAll(ctx, from); err != nil {
			return Variables{}, fmt.Errorf("envFrom[%d]: %w", i, err)
		}
	}
	for _, env := range container.Env {
		if err := b.add(ctx, env); err != nil {
			return Variables{}, fmt.Errorf("env %s: %w", env.Name, err)
		}
	}
	return b.variables, nil
}

type source struct{ kind, name string }

const (
	configMapKind = "ConfigMap"
	secretKind    = "Secret"
)

type builder struct {
	objects     Objects
	pod         *corev1.Pod
	container   *corev1.Container
	allocatable corev1.ResourceList
	// read makes all of a container's variables see one version of an object.
	read      map[source]map[string]string
	variables Variables
	size      int
}

func (b *builder) addAll(ctx context.Context, from corev1.EnvFromSource) (err error) {
	var data map[string]string
	switch {
	case from.ConfigMapRef != nil:
		data, err = b.data(ctx, source{configMapKind, from.ConfigMapRef.Name}, from.ConfigMapRef.Optional)
	case from.SecretRef != nil:
		data, err = b.data(ctx, source{secretKind, from.SecretRef.Name}, from.SecretRef.Optional)
	}
	for _, key := range slices.Sorted(maps.Keys(data)) {
		if err := b.set(from.Prefix+key, data[key]); err != nil {
			return fmt.Errorf("key %s: %w", key, err)
		}
	}
	return err
}

func (b *builder) add(ctx context.Context, env corev1.EnvVar) (err error) {
	value, defined := "", true
	switch from := env.ValueFrom; {
	case env.Value != "" || from == nil:
		value = Expand(env.Value, b.variables.lookup)
	case from.FieldRef != nil:
		value, err = downward.Field(b.pod, from.FieldRef.FieldPath)
	case from.ResourceFieldRef != nil:
		value, err = downward.Resource(b.pod, b.container, from.ResourceFieldRef, b.allocatable)
	case from.ConfigMapKeyRef != nil:
		ref := from.ConfigMapKeyRef
		value, defined, err = b.key(ctx, source{configMapKind, ref.Name}, ref.Key, ref.Optional)
	case from.SecretKeyRef != nil:
		ref := from.SecretKeyRef
		value, defined, err = b.key(ctx, source{secretKind, ref.Name}, ref.Key, ref.Optional)
	default:
		err = errors.New("valueFrom needs one of fieldRef, resourceFieldRef, configMapKeyRef and secretKeyRef")
	}
	if err != nil || !defined {
		return err
	}
	return b.set(env.Name, value)
}

// set refuses what no process could be given.
func (b *builder) set(name, value string) error {
	size := len(name) + len("=") + len(value)
	b.size += size
	switch {
	case strings.ContainsRune(value, 0):
		return errors.New("the value holds a NUL byte; mount it as a file instead")
	case size >= maxString:
		return fmt.Errorf("the variable passes the limit of %d bytes; mount it as a file instead", maxString)
	case b.size > maxStrings:
		return fmt.Errorf("the container's variables pass the limit of %d bytes", maxStrings)
	}
	b.variables.set(name, value)
	return nil
}

func (b *builder) key(ctx context.Context, from source, key string, optional *bool) (value string, found bool, err error) {
	data, err := b.data(ctx, from, optional)
	if err != nil {
		return "", false, err
	}
	value, found = data[key]
	if !found && !ptr.Deref(optional, false) {
		return "", false, fmt.Errorf("%s %s/%s has no key %q", from.kind, b.pod.Namespace, from.name, key)
	}
	return value, found, nil
}

func (b *builder) data(ctx context.Context, from source, optional *bool) (map[string]string, error) {
	if data, ok := b.read[from]; ok {
		return data, nil
	}
	data, err := b.fetch(ctx, from)
	if apierrors.IsNotFound(err) && ptr.Deref(optional, false) {
		return nil, nil
	}
	if err != nil {
		return nil, fmt.Errorf("%s %s/%s: %w", from.kind, b.pod.Namespace, from.name, err)
	}
	b.read[from] = data
	return data, nil
}

func (b *builder) fetch(ctx context.Context, from source) (map[string]string, error) {
	if from.kind == configMapKind {
		configMap, err := b.objects.ConfigMap(ctx, b.pod.Namespace, from.name)
		if err != nil {
			return nil, err
		}
		return configMap.Data, nil
	}
	secret, err := b.objects.Secret(ctx, b.pod.Namespace, from.name)
	if err != nil {
		return nil, err
	}
	data := make(map[string]string, len(secret.Data))
	for key, value := range secret.Data {
		data[key] = string(value)
	}
	return data, nil
}
