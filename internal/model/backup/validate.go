package backup

import (
	"regexp"
	"strings"

	"k8s.io/apimachinery/pkg/api/validate/content"
	metavalidation "k8s.io/apimachinery/pkg/apis/meta/v1/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model/podspec/check"
	"berth.io/berth/internal/model/schedule"
)

const (
	mostHooks       = 16
	mostHookSeconds = 3600
)

// ValidID matches the ID of a backup.
var ValidID = regexp.MustCompile(`^[0-9a-f]{16}$`)

// ValidatePolicy checks all of a policy but its Secret.
func ValidatePolicy(policy *v1alpha1.BackupPolicy) field.ErrorList {
	var l check.List
	spec, path := policy.Spec, field.NewPath("spec")
	if _, err := BackendOf(spec.Repository); err != nil {
		l.Forbid(path.Child("repository"), true, err.Error())
	}
	l.Name(path.Child("secretRef", "name"), spec.SecretRef.Name, content.IsDNS1123Subdomain)
	l.Name(path.Child("secretRef", "namespace"), spec.SecretRef.Namespace, content.IsDNS1123Label)
	if _, err := cronOf(policy); err != nil {
		name, why, _ := strings.Cut(err.Error(), ": ")
		l.Forbid(path.Child(name), true, why)
	}
	keep := spec.Keep
	l.Forbid(path.Child("keep"), min(keep.Last, keep.Hourly, keep.Daily, keep.Weekly, keep.Monthly, keep.Yearly) < 0, "a count cannot be negative")
	for i, namespace := range spec.Claims.Namespaces {
		l.Format(path.Child("claims", "namespaces").Index(i), namespace, content.IsDNS1123Label)
	}
	l.Add(metavalidation.ValidateLabelSelector(spec.Claims.Selector, metavalidation.LabelSelectorValidationOptions{}, path.Child("claims", "selector"))...)
	l.Optional(path.Child("snapshotPool"), spec.SnapshotPool, content.IsDNS1123Label)
	l.Forbid(path.Child("hooks"), len(spec.Hooks) > mostHooks, "at most 16 are allowed")
	for i, hook := range spec.Hooks {
		at := path.Child("hooks").Index(i)
		l.Require(at.Child("before"), len(hook.Before)+len(hook.After) > 0, "set before, after or both")
		l.Forbid(at.Child("timeoutSeconds"), hook.TimeoutSeconds < 0 || hook.TimeoutSeconds > mostHookSeconds, "it is from 0 to 3600")
		l.Optional(at.Child("container"), hook.Container, content.IsDNS1123Label)
		l.Add(metavalidation.ValidateLabelSelector(hook.PodSelector, metavalidation.LabelSelectorValidationOptions{}, at.Child("podSelector"))...)
	}
	return l.Errs
}

// cronOf gives a policy with no schedule its time zone all the same.
func cronOf(policy *v1alpha1.BackupPolicy) (schedule.Cron, error) {
	if policy.Spec.Schedule == "" {
		return schedule.Parse("@yearly", policy.Spec.TimeZone)
	}
	return schedule.Parse(policy.Spec.Schedule, policy.Spec.TimeZone)
}

// Validate checks a Backup's spec.
func Validate(b *v1alpha1.Backup) field.ErrorList {
	var l check.List
	path := field.NewPath("spec")
	l.Forbid(path, (b.Spec.ClaimName == "") == (b.Spec.ID == ""), "set either claimName or id")
	l.Forbid(path.Child("id"), b.Spec.ID != "" && !ValidID.MatchString(b.Spec.ID), "it is 16 hexadecimal digits, as berth backup list shows")
	l.Optional(path.Child("claimName"), b.Spec.ClaimName, content.IsDNS1123Subdomain)
	l.Optional(path.Child("policy"), b.Spec.Policy, content.IsDNS1123Subdomain)
	return l.Errs
}
