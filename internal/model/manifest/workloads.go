package manifest

import (
	"fmt"
	"strconv"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/validate/content"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	metavalidation "k8s.io/apimachinery/pkg/apis/meta/v1/validation"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/utils/ptr"

	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/model/podspec/check"
)

func (v *validator) refuse(path *field.Path, set bool, advice string) {
	if set {
		v.Add(podspec.Refuse(path, advice))
	}
}

// lastingPods checks what the workloads share whose pods never finish.
func (v *validator) lastingPods(selector *metav1.LabelSelector, template *corev1.PodTemplateSpec, minReady int32, claims []corev1.PersistentVolumeClaim) {
	spec := field.NewPath("spec")
	check.AtLeast(&v.List, spec.Child("minReadySeconds"), &minReady, 0)
	if v.Require(spec.Child("selector"), selector != nil && len(selector.MatchLabels)+len(selector.MatchExpressions) > 0, "repeat the template's labels under matchLabels") {
		v.selects(selector, template)
	}
	v.Add(podspec.ValidateTemplate(template, spec.Child("template"), claims)...)
	pod := spec.Child("template", "spec")
	check.OneOf(&v.List, pod.Child("restartPolicy"), &template.Spec.RestartPolicy, corev1.RestartPolicyAlways)
	v.Forbid(pod.Child("activeDeadlineSeconds"), template.Spec.ActiveDeadlineSeconds != nil, "these pods have no deadline; remove it, or use a Job")
}

func (v *validator) selects(selector *metav1.LabelSelector, template *corev1.PodTemplateSpec) {
	spec := field.NewPath("spec")
	v.Add(metavalidation.ValidateLabelSelector(selector, metavalidation.LabelSelectorValidationOptions{}, spec.Child("selector"))...)
	if parsed, err := metav1.LabelSelectorAsSelector(selector); err == nil {
		v.Forbid(spec.Child("template", "metadata", "labels"), !parsed.Matches(labels.Set(template.Labels)),
			fmt.Sprintf("the labels do not match spec.selector, %s", parsed))
	}
}

// pace checks a count or percentage of pods, and returns the number in it.
func (v *validator) pace(value *intstr.IntOrString, path *field.Path, atMostAll bool) int {
	if value.Type == intstr.Int {
		check.AtLeast(&v.List, path, &value.IntVal, 0)
		return int(value.IntVal)
	}
	v.Format(path, value.StrVal, validation.IsValidPercent)
	percent, err := strconv.Atoi(strings.TrimSuffix(value.StrVal, "%"))
	if err != nil {
		return -1
	}
	v.Forbid(path, atMostAll && percent > 100, "must not be over 100%")
	return percent
}

const (
	onlyRolling = "needs type RollingUpdate; remove it"
	neverRolls  = "cannot be 0 when maxSurge is 0"
)

func (v *validator) deployment(d *appsv1.DeploymentSpec, spec *field.Path) {
	check.AtLeast(&v.List, spec.Child("replicas"), d.Replicas, 0)
	v.lastingPods(d.Selector, &d.Template, d.MinReadySeconds, nil)
	check.AtLeast(&v.List, spec.Child("revisionHistoryLimit"), d.RevisionHistoryLimit, 0)
	v.Forbid(spec.Child("progressDeadlineSeconds"), *d.ProgressDeadlineSeconds <= max(d.MinReadySeconds, 0), "must be more than minReadySeconds")
	check.OneOf(&v.List, spec.Child("strategy", "type"), &d.Strategy.Type, appsv1.RollingUpdateDeploymentStrategyType, appsv1.RecreateDeploymentStrategyType)
	rolling, at := d.Strategy.RollingUpdate, spec.Child("strategy", "rollingUpdate")
	if d.Strategy.Type != appsv1.RollingUpdateDeploymentStrategyType {
		v.Forbid(at, rolling != nil, onlyRolling)
		return
	}
	unavailable, surge := v.pace(rolling.MaxUnavailable, at.Child("maxUnavailable"), true), v.pace(rolling.MaxSurge, at.Child("maxSurge"), false)
	v.Forbid(at.Child("maxUnavailable"), unavailable == 0 && surge == 0, neverRolls)
}

func (v *validator) daemonSet(d *appsv1.DaemonSetSpec, spec *field.Path) {
	v.lastingPods(d.Selector, &d.Template, d.MinReadySeconds, nil)
	check.AtLeast(&v.List, spec.Child("revisionHistoryLimit"), d.RevisionHistoryLimit, 0)
	strategy, at := d.UpdateStrategy, spec.Child("updateStrategy", "rollingUpdate")
	check.OneOf(&v.List, spec.Child("updateStrategy", "type"), &strategy.Type, appsv1.RollingUpdateDaemonSetStrategyType, appsv1.OnDeleteDaemonSetStrategyType)
	if rolling := strategy.RollingUpdate; strategy.Type == appsv1.RollingUpdateDaemonSetStrategyType {
		unavailable, surge := v.pace(rolling.MaxUnavailable, at.Child("maxUnavailable"), true), v.pace(rolling.MaxSurge, at.Child("maxSurge"), true)
		v.Forbid(at.Child("maxUnavailable"), unavailable == 0 && surge == 0, neverRolls)
		v.Forbid(at.Child("maxSurge"), unavailable > 0 && surge > 0, "must be 0 unless maxUnavailable is 0")
	}
}

func (v *validator) statefulSet(set *appsv1.StatefulSet, spec *field.Path) {
	s := &set.Spec
	if content.IsDNS1123Subdomain(set.Name) == nil {
		v.Format(field.NewPath("metadata", "name"), set.Name, content.IsDNS1123Label)
	}
	check.AtLeast(&v.List, spec.Child("replicas"), s.Replicas, 0)
	v.lastingPods(s.Selector, &s.Template, s.MinReadySeconds, s.VolumeClaimTemplates)
	v.Optional(spec.Child("serviceName"), s.ServiceName, content.IsDNS1123Label)
	check.OneOf(&v.List, spec.Child("podManagementPolicy"), &s.PodManagementPolicy, appsv1.OrderedReadyPodManagement, appsv1.ParallelPodManagement)
	if s.Ordinals != nil {
		check.AtLeast(&v.List, spec.Child("ordinals", "start"), &s.Ordinals.Start, 0)
	}
	check.OneOf(&v.List, spec.Child("updateStrategy", "type"), &s.UpdateStrategy.Type, appsv1.RollingUpdateStatefulSetStrategyType, appsv1.OnDeleteStatefulSetStrategyType)
	rolling, at := s.UpdateStrategy.RollingUpdate, spec.Child("updateStrategy", "rollingUpdate")
	if s.UpdateStrategy.Type != appsv1.RollingUpdateStatefulSetStrategyType {
		v.Forbid(at, rolling != nil, onlyRolling)
	} else if rolling != nil {
		check.AtLeast(&v.List, at.Child("partition"), rolling.Partition, 0)
		v.Forbid(at.Child("maxUnavailable"), v.pace(rolling.MaxUnavailable, at.Child("maxUnavailable"), true) == 0, "cannot be 0")
	}
	v.retention(s.PersistentVolumeClaimRetentionPolicy.WhenDeleted, spec.Child("persistentVolumeClaimRetentionPolicy", "whenDeleted"))
	v.retention(s.PersistentVolumeClaimRetentionPolicy.WhenScaled, spec.Child("persistentVolumeClaimRetentionPolicy", "whenScaled"))
	names := map[string]bool{}
	for i := range s.VolumeClaimTemplates {
		claim, at := &s.VolumeClaimTemplates[i], spec.Child("volumeClaimTemplates").Index(i)
		v.Name(at.Child("metadata", "name"), claim.Name, content.IsDNS1123Label)
		v.Unique(at.Child("metadata", "name"), claim.Name, names)
		v.Add(podspec.ValidateClaim(claim, at)...)
	}
}

func (v *validator) retention(policy appsv1.PersistentVolumeClaimRetentionPolicyType, path *field.Path) {
	if policy == appsv1.DeletePersistentVolumeClaimRetentionPolicyType {
		v.Add(podspec.Refuse(path, "only berth delete pvc erases a claim; use Retain"))
		return
	}
	check.OneOf(&v.List, path, &policy, appsv1.RetainPersistentVolumeClaimRetentionPolicyType)
}

func (v *validator) job(job *batchv1.Job, spec *field.Path) {
	j := &job.Spec
	check.AtLeast(&v.List, spec.Child("parallelism"), j.Parallelism, 0)
	check.AtLeast(&v.List, spec.Child("completions"), j.Completions, 0)
	check.AtLeast(&v.List, spec.Child("activeDeadlineSeconds"), j.ActiveDeadlineSeconds, 0)
	check.AtLeast(&v.List, spec.Child("backoffLimit"), j.BackoffLimit, 0)
	check.AtLeast(&v.List, spec.Child("ttlSecondsAfterFinished"), j.TTLSecondsAfterFinished, 0)
	check.OneOf(&v.List, spec.Child("completionMode"), j.CompletionMode, batchv1.NonIndexedCompletion, batchv1.IndexedCompletion)
	check.OneOf(&v.List, spec.Child("podReplacementPolicy"), j.PodReplacementPolicy, batchv1.TerminatingOrFailed, batchv1.Failed)
	if *j.CompletionMode == batchv1.IndexedCompletion && v.Require(spec.Child("completions"), j.Completions != nil, "an Indexed Job needs a count") {
		v.Forbid(field.NewPath("metadata", "name"), *j.Completions > 0 && content.IsDNS1123Label(fmt.Sprint(job.Name, "-", *j.Completions-1)) != nil,
			"with an index after it, the name must be a host name: at most 63 characters, and no dots")
	}
	if !*j.ManualSelector {
		v.Forbid(field.NewPath("metadata", "name"), len(job.Name) > content.LabelValueMaxLength, "a Job's name becomes a label, of at most 63 characters; shorten it")
		v.Forbid(spec.Child("selector"), j.Selector != nil && len(j.Selector.MatchLabels)+len(j.Selector.MatchExpressions) > 0, "a Job gets its own selector; remove it")
	} else if v.Require(spec.Child("selector"), j.Selector != nil, "manualSelector needs one") {
		v.selects(j.Selector, &j.Template)
	}
	v.Add(podspec.ValidateTemplate(&j.Template, spec.Child("template"), nil)...)
	v.Forbid(spec.Child("template", "spec", "restartPolicy"), j.Template.Spec.RestartPolicy == corev1.RestartPolicyAlways,
		"a Job's pods must end; set it to Never or OnFailure")

	const failures = "every failure counts alike; use backoffLimit"
	v.refuse(spec.Child("podFailurePolicy"), j.PodFailurePolicy != nil, failures)
	v.refuse(spec.Child("backoffLimitPerIndex"), j.BackoffLimitPerIndex != nil, failures)
	v.refuse(spec.Child("maxFailedIndexes"), j.MaxFailedIndexes != nil, failures)
	v.refuse(spec.Child("successPolicy"), j.SuccessPolicy != nil, "a Job succeeds when all its pods do; remove it")
	v.refuse(spec.Child("scheduling"), j.Scheduling != nil, "pods start one by one, not as a group; remove it")
	v.refuse(spec.Child("managedBy"), ptr.Deref(j.ManagedBy, batchv1.JobControllerName) != batchv1.JobControllerName, "no other controller runs here; remove it")
}
