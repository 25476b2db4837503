package volume

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"berth.io/berth/kubelet/internal/atomicdir"
	"berth.io/berth/kubelet/internal/downward"
)

// project brings a volume's files up to date. Once it has files, it keeps them
// through any trouble with their objects, so that containers can still restart.
func (m *Manager) project(ctx context.Context, pod *corev1.Pod, v *corev1.Volume, dir localDir) error {
	if err := m.makeDir(pod, dir); err != nil {
		return err
	}
	files, err := m.files(ctx, pod, asProjected(v))
	if err == nil {
		m.noteStale(podVolume{pod.UID, v.Name}, "")
		return atomicdir.Write(dir.path, files, fsGroup(pod))
	}
	if ctx.Err() != nil || !atomicdir.Written(dir.path) {
		return err
	}
	if m.noteStale(podVolume{pod.UID, v.Name}, err.Error()) {
		m.config.Log.Warn("volume keeps its last files", "pod", pod.Namespace+"/"+pod.Name, "volume", v.Name, "error", err)
	}
	return nil
}

type podVolume struct {
	pod  types.UID
	name string
}

// noteStale reports whether the cause is new. That of a volume which is up to date is "".
func (m *Manager) noteStale(v podVolume, cause string) (changed bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	changed, m.stale[v] = m.stale[v] != cause, cause
	return changed
}

func (m *Manager) forgetStale(pod types.UID) {
	m.mu.Lock()
	defer m.mu.Unlock()
	maps.DeleteFunc(m.stale, func(v podVolume, _ string) bool { return v.pod == pod })
}

// asProjected restates a volume of one source in the general form.
func asProjected(v *corev1.Volume) *corev1.ProjectedVolumeSource {
	var source corev1.VolumeProjection
	var mode *int32
	switch {
	case v.ConfigMap != nil:
		from := v.ConfigMap
		source.ConfigMap = &corev1.ConfigMapProjection{LocalObjectReference: from.LocalObjectReference, Items: from.Items, Optional: from.Optional}
		mode = from.DefaultMode
	case v.Secret != nil:
		from := v.Secret
		source.Secret = &corev1.SecretProjection{Items: from.Items, Optional: from.Optional}
		source.Secret.Name, mode = from.SecretName, from.DefaultMode
	case v.DownwardAPI != nil:
		source.DownwardAPI, mode = &corev1.DownwardAPIProjection{Items: v.DownwardAPI.Items}, v.DownwardAPI.DefaultMode
	default:
		return v.Projected
	}
	return &corev1.ProjectedVolumeSource{Sources: []corev1.VolumeProjection{source}, DefaultMode: mode}
}

// projection gathers a volume's files. Of two at one path, the later wins.
type projection struct {
	defaultMode *int32
	files       map[string]atomicdir.File
}

func (m *Manager) files(ctx context.Context, pod *corev1.Pod, volume *corev1.ProjectedVolumeSource) (map[string]atomicdir.File, error) {
	p := projection{defaultMode: volume.DefaultMode, files: map[string]atomicdir.File{}}
	for _, source := range volume.Sources {
		var err error
		switch {
		case source.ConfigMap != nil:
			err = p.addConfigMap(ctx, m.config.Objects, pod.Namespace, source.ConfigMap)
		case source.Secret != nil:
			err = p.addSecret(ctx, m.config.Objects, pod.Namespace, source.Secret)
		case source.DownwardAPI != nil:
			err = p.addFields(pod, source.DownwardAPI.Items, m.config.Allocatable)
		case source.ServiceAccountToken != nil && m.config.Token != nil:
			var token string
			token, err = m.config.Token(ctx, pod, source.ServiceAccountToken)
			p.add(source.ServiceAccountToken.Path, []byte(token), nil)
		case source != corev1.VolumeProjection{}:
			err = errors.New("only configMap, secret, downwardAPI and serviceAccountToken sources can be projected")
		}
		if err != nil {
			return nil, err
		}
	}
	return p.files, nil
}

func (p projection) add(path string, data []byte, mode *int32) {
	p.files[path] = atomicdir.File{Data: data, Mode: fs.FileMode(ptr.Deref(cmp.Or(mode, p.defaultMode), 0o644))}
}

func (p projection) addConfigMap(ctx context.Context, objects Objects, namespace string, source *corev1.ConfigMapProjection) error {
	optional := ptr.Deref(source.Optional, false)
	configMap, err := objects.ConfigMap(ctx, namespace, source.Name)
	if err == nil {
		data := map[string][]byte{}
		maps.Copy(data, configMap.BinaryData)
		for key, text := range configMap.Data {
			data[key] = []byte(text)
		}
		err = p.addKeys(data, source.Items, optional)
	}
	if err == nil || optional && apierrors.IsNotFound(err) {
		return nil
	}
	return fmt.Errorf("read ConfigMap %s/%s: %w", namespace, source.Name, err)
}

func (p projection) addSecret(ctx context.Context, objects Objects, namespace string, source *corev1.SecretProjection) error {
	optional := ptr.Deref(source.Optional, false)
	secret, err := objects.Secret(ctx, namespace, source.Name)
	if err == nil {
		err = p.addKeys(secret.Data, source.Items, optional)
	}
	if err == nil || optional && apierrors.IsNotFound(err) {
		return nil
	}
	return fmt.Errorf("read Secret %s/%s: %w", namespace, source.Name, err)
}

func (p projection) addKeys(data map[string][]byte, items []corev1.KeyToPath, optional bool) error {
	if len(items) == 0 {
		for key, value := range data {
			p.add(key, value, nil)
		}
	}
	for _, item := range items {
		if value, found := data[item.Key]; found {
			p.add(item.Path, value, item.Mode)
		} else if !optional {
			return fmt.Errorf("it has no key %q", item.Key)
		}
	}
	return nil
}

func (p projection) addFields(pod *corev1.Pod, items []corev1.DownwardAPIVolumeFile, allocatable corev1.ResourceList) error {
	for _, item := range items {
		text, err := "", errors.New("it needs fieldRef or resourceFieldRef")
		if item.FieldRef != nil {
			text, err = downward.Field(pod, item.FieldRef.FieldPath)
		} else if item.ResourceFieldRef != nil {
			text, err = downward.Resource(pod, nil, item.ResourceFieldRef, allocatable)
		}
		if err != nil {
			return fmt.Errorf("downwardAPI item %q: %w", item.Path, err)
		}
		p.add(item.Path, []byte(text), item.Mode)
	}
	return nil
}
