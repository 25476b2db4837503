package manifest

import (
	"cmp"
	"maps"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/model/poolspec"
)

// templateOf returns a workload's pod template and its path, or nil.
func templateOf(object Object) (*corev1.PodTemplateSpec, *field.Path) {
	path := field.NewPath("spec", "template")
	switch object := object.(type) {
	case *appsv1.Deployment:
		return &object.Spec.Template, path
	case *appsv1.ReplicaSet:
		return &object.Spec.Template, path
	case *appsv1.StatefulSet:
		return &object.Spec.Template, path
	case *appsv1.DaemonSet:
		return &object.Spec.Template, path
	case *batchv1.Job:
		return &object.Spec.Template, path
	}
	return nil, nil
}

func setDefaults(object Object) {
	defaultDevices(object)
	if template, _ := templateOf(object); template != nil {
		podspec.DefaultTemplate(template)
	}
	switch object := object.(type) {
	case *corev1.Pod:
		podspec.Default(object)
	case *corev1.Secret:
		defaultSecret(object)
	case *corev1.Service:
		defaultService(&object.Spec)
	case *corev1.PersistentVolumeClaim:
		podspec.DefaultClaim(&object.Spec)
	case *storagev1.StorageClass:
		object.ReclaimPolicy = cmp.Or(object.ReclaimPolicy, new(corev1.PersistentVolumeReclaimDelete))
		object.VolumeBindingMode = cmp.Or(object.VolumeBindingMode, new(storagev1.VolumeBindingImmediate))
	case *v1alpha1.Pool:
		poolspec.Default(object)
	case *appsv1.Deployment:
		defaultDeployment(&object.Spec)
	case *appsv1.ReplicaSet:
		object.Spec.Replicas = cmp.Or(object.Spec.Replicas, new(int32(1)))
	case *appsv1.StatefulSet:
		defaultStatefulSet(&object.Spec)
	case *appsv1.DaemonSet:
		defaultDaemonSet(&object.Spec)
	case *batchv1.Job:
		defaultJob(object)
	}
}

func defaultSecret(secret *corev1.Secret) {
	secret.Type = cmp.Or(secret.Type, corev1.SecretTypeOpaque)
	for key, value := range secret.StringData {
		if secret.Data == nil {
			secret.Data = map[string][]byte{}
		}
		secret.Data[key] = []byte(value)
	}
	secret.StringData = nil
}

func defaultDeployment(spec *appsv1.DeploymentSpec) {
	spec.Replicas = cmp.Or(spec.Replicas, new(int32(1)))
	spec.RevisionHistoryLimit = cmp.Or(spec.RevisionHistoryLimit, new(int32(10)))
	spec.ProgressDeadlineSeconds = cmp.Or(spec.ProgressDeadlineSeconds, new(int32(600)))
	spec.Strategy.Type = cmp.Or(spec.Strategy.Type, appsv1.RollingUpdateDeploymentStrategyType)
	if spec.Strategy.Type == appsv1.RollingUpdateDeploymentStrategyType {
		rolling := cmp.Or(spec.Strategy.RollingUpdate, &appsv1.RollingUpdateDeployment{})
		rolling.MaxUnavailable = cmp.Or(rolling.MaxUnavailable, new(intstr.FromString("25%")))
		rolling.MaxSurge = cmp.Or(rolling.MaxSurge, new(intstr.FromString("25%")))
		spec.Strategy.RollingUpdate = rolling
	}
}

func defaultStatefulSet(spec *appsv1.StatefulSetSpec) {
	spec.Replicas = cmp.Or(spec.Replicas, new(int32(1)))
	spec.RevisionHistoryLimit = cmp.Or(spec.RevisionHistoryLimit, new(int32(10)))
	spec.PodManagementPolicy = cmp.Or(spec.PodManagementPolicy, appsv1.OrderedReadyPodManagement)
	strategy := &spec.UpdateStrategy
	if strategy.Type == "" {
		strategy.Type = appsv1.RollingUpdateStatefulSetStrategyType
		strategy.RollingUpdate = cmp.Or(strategy.RollingUpdate, &appsv1.RollingUpdateStatefulSetStrategy{})
	}
	if rolling := strategy.RollingUpdate; rolling != nil && strategy.Type == appsv1.RollingUpdateStatefulSetStrategyType {
		rolling.Partition = cmp.Or(rolling.Partition, new(int32(0)))
		rolling.MaxUnavailable = cmp.Or(rolling.MaxUnavailable, new(intstr.FromInt32(1)))
	}
	retention := cmp.Or(spec.PersistentVolumeClaimRetentionPolicy, &appsv1.StatefulSetPersistentVolumeClaimRetentionPolicy{})
	retention.WhenDeleted = cmp.Or(retention.WhenDeleted, appsv1.RetainPersistentVolumeClaimRetentionPolicyType)
	retention.WhenScaled = cmp.Or(retention.WhenScaled, appsv1.RetainPersistentVolumeClaimRetentionPolicyType)
	spec.PersistentVolumeClaimRetentionPolicy = retention
	for i := range spec.VolumeClaimTemplates {
		claim := &spec.VolumeClaimTemplates[i]
		claim.TypeMeta = metav1.TypeMeta{APIVersion: "v1", Kind: "PersistentVolumeClaim"}
		podspec.DefaultClaim(&claim.Spec)
	}
}

func defaultDaemonSet(spec *appsv1.DaemonSetSpec) {
	spec.RevisionHistoryLimit = cmp.Or(spec.RevisionHistoryLimit, new(int32(10)))
	spec.UpdateStrategy.Type = cmp.Or(spec.UpdateStrategy.Type, appsv1.RollingUpdateDaemonSetStrategyType)
	if spec.UpdateStrategy.Type == appsv1.RollingUpdateDaemonSetStrategyType {
		rolling := cmp.Or(spec.UpdateStrategy.RollingUpdate, &appsv1.RollingUpdateDaemonSet{})
		rolling.MaxUnavailable = cmp.Or(rolling.MaxUnavailable, new(intstr.FromInt32(1)))
		rolling.MaxSurge = cmp.Or(rolling.MaxSurge, new(intstr.FromInt32(0)))
		spec.UpdateStrategy.RollingUpdate = rolling
	}
}

// defaultJob leaves out the selector and labels that a server derives from the UID.
func defaultJob(job *batchv1.Job) {
	spec := &job.Spec
	if spec.Completions == nil && spec.Parallelism == nil {
		spec.Completions = new(int32(1))
	}
	spec.Parallelism = cmp.Or(spec.Parallelism, new(int32(1)))
	spec.BackoffLimit = cmp.Or(spec.BackoffLimit, new(int32(6)))
	spec.CompletionMode = cmp.Or(spec.CompletionMode, new(batchv1.NonIndexedCompletion))
	spec.Suspend = cmp.Or(spec.Suspend, new(false))
	spec.ManualSelector = cmp.Or(spec.ManualSelector, new(false))
	spec.PodReplacementPolicy = cmp.Or(spec.PodReplacementPolicy, new(batchv1.TerminatingOrFailed))
	if len(job.Labels) == 0 {
		job.Labels = maps.Clone(spec.Template.Labels)
	}
}
