package podspec

import (
	"reflect"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/validate/content"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"berth.io/berth/internal/model/podspec/check"
)

func (v *validator) volumes(path *field.Path) {
	v.isClaim = map[string]bool{}
	names, ownClaims := map[string]bool{}, map[string]bool{}
	for _, volume := range v.spec.Volumes {
		if volume.Ephemeral != nil && v.podName != "" {
			ownClaims[v.podName+"-"+volume.Name] = true
		}
	}
	for i, volume := range v.spec.Volumes {
		at := path.Index(i)
		v.Name(at.Child("name"), volume.Name, content.IsDNS1123Label)
		v.Unique(at.Child("name"), volume.Name, names)
		v.isClaim[volume.Name] = volume.PersistentVolumeClaim != nil || volume.Ephemeral != nil
		if slices.ContainsFunc(v.claims, func(c corev1.PersistentVolumeClaim) bool { return c.Name == volume.Name }) {
			continue
		}
		v.oneVolumeType(volume.VolumeSource, at)
		v.localVolume(volume.VolumeSource, at)
		v.fileVolume(volume.VolumeSource, at)
		if volume.CSI != nil {
			v.Require(at.Child("csi", "driver"), volume.CSI.Driver != "", "")
		}
		if volume.NFS != nil {
			v.Add(validateNFS(volume.NFS, at.Child("nfs"))...)
		}
		if claim := volume.PersistentVolumeClaim; claim != nil {
			at := at.Child("persistentVolumeClaim", "claimName")
			v.Require(at, claim.ClaimName != "", "")
			v.Forbid(at, ownClaims[claim.ClaimName], "that is the claim of one of the pod's ephemeral volumes; mount that volume")
		}
		if volume.Ephemeral != nil {
			v.ephemeral(volume, at)
		}
	}
	for _, claim := range v.claims {
		v.isClaim[claim.Name] = true
	}
}

func (v *validator) oneVolumeType(source corev1.VolumeSource, path *field.Path) {
	var names []string
	var set []bool
	for f, value := range reflect.ValueOf(source).Fields() {
		if !value.IsZero() {
			names, set = append(names, jsonName(f)), append(set, true)
		}
	}
	v.ExactlyOne(path, strings.Join(names, " "), set...)
}

func (v *validator) localVolume(source corev1.VolumeSource, path *field.Path) {
	if dir := source.EmptyDir; dir != nil && dir.SizeLimit != nil {
		v.Forbid(path.Child("emptyDir", "sizeLimit"), dir.SizeLimit.Sign() < 0, "must not be negative")
	}
	if host := source.HostPath; host != nil {
		v.Name(path.Child("hostPath", "path"), host.Path, hasNoBackstep)
		if host.Path != "" && !strings.HasPrefix(host.Path, "/") {
			v.Add(Refuse(path.Child("hostPath", "path"), "a relative path has no fixed meaning; use an absolute one"))
		}
		check.OneOf(&v.List, path.Child("hostPath", "type"), host.Type, corev1.HostPathUnset, corev1.HostPathDirectoryOrCreate, corev1.HostPathDirectory,
			corev1.HostPathFileOrCreate, corev1.HostPathFile, corev1.HostPathSocket, corev1.HostPathCharDev, corev1.HostPathBlockDev)
	}
}

func (v *validator) fileVolume(source corev1.VolumeSource, path *field.Path) {
	if s, at := source.Secret, path.Child("secret"); s != nil {
		v.Require(at.Child("secretName"), s.SecretName != "", "")
		v.mode(s.DefaultMode, at.Child("defaultMode"))
		v.keyFiles(s.Items, at, nil)
	}
	if s, at := source.ConfigMap, path.Child("configMap"); s != nil {
		v.Require(at.Child("name"), s.Name != "", "")
		v.mode(s.DefaultMode, at.Child("defaultMode"))
		v.keyFiles(s.Items, at, nil)
	}
	if s, at := source.DownwardAPI, path.Child("downwardAPI"); s != nil {
		v.mode(s.DefaultMode, at.Child("defaultMode"))
		v.downwardFiles(s.Items, at, nil)
	}
	if s, at := source.Projected, path.Child("projected"); s != nil {
		v.mode(s.DefaultMode, at.Child("defaultMode"))
		files := map[string]bool{}
		for i, projection := range s.Sources {
			v.projection(projection, at.Child("sources").Index(i), files)
		}
	}
}

func (v *validator) projection(p corev1.VolumeProjection, path *field.Path, files map[string]bool) {
	if set := []bool{p.Secret != nil, p.ConfigMap != nil, p.DownwardAPI != nil}; slices.Contains(set, true) {
		v.ExactlyOne(path, "secret configMap downwardAPI", set...)
	}
	if p.Secret != nil {
		v.Require(path.Child("secret", "name"), p.Secret.Name != "", "")
		v.keyFiles(p.Secret.Items, path.Child("secret"), files)
	}
	if p.ConfigMap != nil {
		v.Require(path.Child("configMap", "name"), p.ConfigMap.Name != "", "")
		v.keyFiles(p.ConfigMap.Items, path.Child("configMap"), files)
	}
	if p.DownwardAPI != nil {
		v.downwardFiles(p.DownwardAPI.Items, path.Child("downwardAPI"), files)
	}
}

func (v *validator) keyFiles(items []corev1.KeyToPath, path *field.Path, files map[string]bool) {
	for i, item := range items {
		at := path.Child("items").Index(i)
		v.Require(at.Child("key"), item.Key != "", "")
		v.file(item.Path, item.Mode, at, files)
	}
}

func (v *validator) downwardFiles(items []corev1.DownwardAPIVolumeFile, path *field.Path, files map[string]bool) {
	for i, item := range items {
		at := path.Child("items").Index(i)
		v.file(item.Path, item.Mode, at, files)
		v.ExactlyOne(at, "fieldRef resourceFieldRef", item.FieldRef != nil, item.ResourceFieldRef != nil)
		if item.FieldRef != nil {
			v.fieldRef(item.FieldRef, at.Child("fieldRef"), fileFields)
		}
		if ref := item.ResourceFieldRef; ref != nil {
			v.Require(at.Child("resourceFieldRef", "containerName"), ref.ContainerName != "", "")
			v.resourceRef(ref, at.Child("resourceFieldRef"))
		}
	}
}

// file checks one item. Paths must be unique only in a projected volume, which
// passes the ones it has so far.
func (v *validator) file(name string, mode *int32, path *field.Path, files map[string]bool) {
	v.Name(path.Child("path"), name, isFilePath)
	v.mode(mode, path.Child("mode"))
	if files != nil {
		v.Unique(path.Child("path"), name, files)
	}
}

func (v *validator) mode(mode *int32, path *field.Path) {
	if mode != nil && (*mode < 0 || *mode > 0o777) {
		v.Add(field.Invalid(path, *mode, "must be from 0 to 0777; in YAML an octal mode needs its leading 0, and JSON has only decimal"))
	}
}
