package manifest

import (
	"encoding/json"
	"maps"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	nodev1 "k8s.io/api/node/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/validate/content"
	apivalidation "k8s.io/apimachinery/pkg/api/validation"
	metavalidation "k8s.io/apimachinery/pkg/apis/meta/v1/validation"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model/backup"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/model/podspec/check"
	"berth.io/berth/internal/model/poolspec"
	"berth.io/berth/internal/model/snapshot"
)

type validator struct{ check.List }

// validate checks a defaulted object.
func validate(object Object) field.ErrorList {
	var v validator
	v.metadata(object)
	v.devices(object)
	switch spec := field.NewPath("spec"); object := object.(type) {
	case *corev1.Pod:
		v.Add(podspec.Validate(object)...)
	case *corev1.ConfigMap:
		v.configMap(object)
	case *corev1.Secret:
		v.secret(object)
	case *corev1.Service:
		v.service(object, spec)
	case *corev1.PersistentVolumeClaim:
		// Unlike a template, it may name its volume.
		unnamed := *object
		unnamed.Spec.VolumeName = ""
		v.Add(podspec.ValidateClaim(&unnamed, nil)...)
	case *storagev1.StorageClass:
		v.storageClass(object)
	case *snapshot.VolumeSnapshot:
		source := object.Spec.Source
		v.Forbid(spec.Child("source"), (source.PersistentVolumeClaimName == "") == (source.VolumeSnapshotContentName == ""),
			"set either persistentVolumeClaimName or volumeSnapshotContentName")
	case *snapshot.VolumeSnapshotClass:
		v.snapshotClass(object)
	case *snapshot.VolumeGroupSnapshot:
		v.groupSnapshot(object, spec.Child("source"))
	case *snapshot.VolumeGroupSnapshotClass:
		v.snapshotClass(object.ForMembers())
	case *v1alpha1.SnapshotPolicy:
		v.snapshotPolicy(object, spec)
	case *v1alpha1.BackupPolicy:
		v.Add(backup.ValidatePolicy(object)...)
	case *v1alpha1.Backup:
		v.Add(backup.Validate(object)...)
	case *nodev1.RuntimeClass:
		v.runtimeClass(object)
	case *v1alpha1.Pool:
		v.Add(poolspec.Validate(object)...)
	case *appsv1.Deployment:
		v.deployment(&object.Spec, spec)
	case *appsv1.ReplicaSet:
		check.AtLeast(&v.List, spec.Child("replicas"), object.Spec.Replicas, 0)
		v.lastingPods(object.Spec.Selector, &object.Spec.Template, object.Spec.MinReadySeconds, nil)
	case *appsv1.StatefulSet:
		v.statefulSet(object, spec)
	case *appsv1.DaemonSet:
		v.daemonSet(&object.Spec, spec)
	case *batchv1.Job:
		v.job(object, spec)
	}
	return v.Errs
}

func (v *validator) metadata(object Object) {
	path := field.NewPath("metadata")
	if object.GetName() == "" && object.GetGenerateName() != "" {
		v.Add(podspec.Refuse(path.Child("generateName"), "an object is found again by its name; set metadata.name"))
		return
	}
	for _, err := range apivalidation.ValidateObjectMetaAccessor(object, object.GetNamespace() != "", apivalidation.NameIsDNSSubdomain, path) {
		if _, isPool := object.(*v1alpha1.Pool); isPool && err.Field == "metadata.name" {
			continue // A Pool's own rule is stricter.
		}
		if err.Type == field.ErrorTypeRequired {
			err.Detail = "" // It would recommend generateName.
		}
		v.Add(err)
	}
}

func (v *validator) configMap(c *corev1.ConfigMap) {
	data := field.NewPath("data")
	size := checkKeys(v, c.Data, data) + checkKeys(v, c.BinaryData, field.NewPath("binaryData"))
	v.Forbid(data, size > corev1.MaxSecretSize, tooMuchData)
	for _, key := range slices.Sorted(maps.Keys(c.BinaryData)) {
		_, both := c.Data[key]
		v.Forbid(data.Key(key), both, "the key is in binaryData too; keep one")
	}
}

const tooMuchData = "the values come to over 1 MiB; keep large data in a volume"

// checkKeys checks that each key can name a file, and returns the values' size.
func checkKeys[T string | []byte](v *validator, data map[string]T, path *field.Path) (size int) {
	for _, key := range slices.Sorted(maps.Keys(data)) {
		v.Format(path.Key(key), key, validation.IsConfigMapKey)
		size += len(data[key])
	}
	return size
}

func (v *validator) secret(s *corev1.Secret) {
	data := field.NewPath("data")
	v.Forbid(data, checkKeys(v, s.Data, data) > corev1.MaxSecretSize, tooMuchData)
	has := func(key string) bool { _, ok := s.Data[key]; return ok }
	need := func(key string, present bool) bool {
		return v.Require(data.Key(key), present, "a Secret of type "+string(s.Type)+" needs this key")
	}
	needJSON := func(key string) {
		if need(key, has(key)) {
			v.Forbid(data.Key(key), json.Unmarshal(s.Data[key], &struct{}{}) != nil, "the value is not a JSON object")
		}
	}
	switch s.Type {
	case corev1.SecretTypeDockercfg:
		needJSON(corev1.DockerConfigKey)
	case corev1.SecretTypeDockerConfigJson:
		needJSON(corev1.DockerConfigJsonKey)
	case corev1.SecretTypeBasicAuth:
		need(corev1.BasicAuthUsernameKey, has(corev1.BasicAuthUsernameKey) || has(corev1.BasicAuthPasswordKey))
	case corev1.SecretTypeSSHAuth:
		need(corev1.SSHAuthPrivateKey, len(s.Data[corev1.SSHAuthPrivateKey]) > 0)
	case corev1.SecretTypeTLS:
		need(corev1.TLSCertKey, has(corev1.TLSCertKey))
		need(corev1.TLSPrivateKeyKey, has(corev1.TLSPrivateKeyKey))
	case corev1.SecretTypeServiceAccountToken:
		v.Add(podspec.Refuse(field.NewPath("type"), "no API server issues tokens; put one in an Opaque Secret"))
	}
}

func (v *validator) storageClass(c *storagev1.StorageClass) {
	if path := field.NewPath("provisioner"); v.Require(path, c.Provisioner != "", "use "+v1alpha1.CSIDriverName) {
		v.Format(path, strings.ToLower(c.Provisioner), content.IsLabelKey)
	}
	size := 0
	for key, value := range c.Parameters {
		size += len(key) + len(value)
	}
	_, emptyKey := c.Parameters[""]
	v.Forbid(field.NewPath("parameters"), emptyKey, "a parameter needs a name")
	v.Forbid(field.NewPath("parameters"), len(c.Parameters) > 512 || size > 256<<10, "at most 512 parameters, of 256 KiB in all, are allowed")
	check.OneOf(&v.List, field.NewPath("reclaimPolicy"), c.ReclaimPolicy, corev1.PersistentVolumeReclaimDelete, corev1.PersistentVolumeReclaimRetain)
	check.OneOf(&v.List, field.NewPath("volumeBindingMode"), c.VolumeBindingMode, storagev1.VolumeBindingImmediate, storagev1.VolumeBindingWaitForFirstConsumer)
}

func (v *validator) snapshotClass(c *snapshot.VolumeSnapshotClass) {
	v.Require(field.NewPath("driver"), c.Driver != "", "use "+v1alpha1.CSIDriverName)
	for _, key := range slices.Sorted(maps.Keys(c.Parameters)) {
		v.Forbid(field.NewPath("parameters").Key(key), c.Driver == v1alpha1.CSIDriverName && key != v1alpha1.PoolParameter,
			"berth's snapshots have only the parameter "+v1alpha1.PoolParameter)
	}
	check.OneOf(&v.List, field.NewPath("deletionPolicy"), &c.DeletionPolicy, snapshot.Delete, snapshot.Retain)
}

func (v *validator) runtimeClass(c *nodev1.RuntimeClass) {
	v.Name(field.NewPath("handler"), c.Handler, content.IsDNS1123Label)
	if c.Overhead != nil {
		v.Add(podspec.ValidateOverhead(c.Overhead.PodFixed, field.NewPath("overhead"))...)
	}
	if c.Scheduling != nil {
		v.Add(metavalidation.ValidateLabels(c.Scheduling.NodeSelector, field.NewPath("scheduling", "nodeSelector"))...)
	}
}
