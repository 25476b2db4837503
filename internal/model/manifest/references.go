package manifest

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/utils/ptr"
)

// CheckReferences returns an *Error if the set holds an object twice, or needs
// an object or key that is neither in the set nor found by lookup, which may be nil.
func (s *Set) CheckReferences(lookup func(Key) (Object, bool)) error {
	var problems []Problem
	index := map[Key]Document{}
	for _, d := range s.Documents {
		key := KeyOf(d.Object)
		if first, ok := index[key]; ok {
			twice := fmt.Sprintf("%s is also defined at %s:%d; rename or remove one", key, first.File, first.Line)
			problems = append(problems, d.problems(field.ErrorList{field.Forbidden(field.NewPath("metadata", "name"), twice)})...)
			continue
		}
		index[key] = d
	}
	for _, d := range s.Documents {
		for _, need := range needsOf(d.Object) {
			target, found := index[need.target].Object, true
			if target == nil && lookup != nil {
				target, found = lookup(need.target)
			}
			if len(problems) <= maxProblems {
				problems = append(problems, d.problems(s.check(need, target, found && target != nil))...)
			}
		}
	}
	return asError(problems)
}

func (s *Set) check(n need, target Object, found bool) field.ErrorList {
	if !found {
		if s.makesClaim(n.target) {
			return nil
		}
		return field.ErrorList{field.Forbidden(n.path, fmt.Sprintf("%s does not exist; %s", n.target, s.adviseOn(n.target)))}
	}
	var errs field.ErrorList
	for _, key := range n.keys {
		if len(errs) <= maxProblems && !hasKey(target, key.name, n.textOnly) {
			advice := didYouMean(key.name, keysOf(target), "add it, or set optional: true")
			errs = append(errs, field.Forbidden(key.path, fmt.Sprintf("%s has no key %q; %s", n.target, key.name, advice)))
		}
	}
	return errs
}

func (s *Set) adviseOn(missing Key) string {
	var names []string
	advice := "add it to the manifests"
	for _, d := range s.Documents {
		switch key := KeyOf(d.Object); {
		case key.Kind == missing.Kind && key.Namespace == missing.Namespace:
			names = append(names, key.Name)
		case key.Kind == missing.Kind && key.Name == missing.Name:
			return fmt.Sprintf("the one in namespace %q cannot be used from another", key.Namespace)
		case key.Name == missing.Name && holdsKeys(key) && holdsKeys(missing) && key.Kind != missing.Kind:
			advice = "add it to the manifests, or refer to the " + key.Kind + " of that name"
		}
	}
	return didYouMean(missing.Name, names, advice)
}

// makesClaim reports whether a StatefulSet of the set will make that claim.
func (s *Set) makesClaim(claim Key) bool {
	for _, d := range s.Documents {
		set, ok := d.Object.(*appsv1.StatefulSet)
		if !ok || claim.Kind != "PersistentVolumeClaim" || set.Namespace != claim.Namespace {
			continue
		}
		first := int(ptr.Deref(set.Spec.Ordinals, appsv1.StatefulSetOrdinals{}).Start)
		for _, template := range set.Spec.VolumeClaimTemplates {
			suffix, ok := strings.CutPrefix(claim.Name, template.Name+"-"+set.Name+"-")
			if n, _ := strconv.Atoi(suffix); ok && strconv.Itoa(n) == suffix && n >= first && n-first < int(ptr.Deref(set.Spec.Replicas, 1)) {
				return true
			}
		}
	}
	return false
}

func holdsKeys(key Key) bool { return key.Kind == "ConfigMap" || key.Kind == "Secret" }

func hasKey(object Object, key string, textOnly bool) (found bool) {
	switch object := object.(type) {
	case *corev1.ConfigMap:
		if _, found = object.Data[key]; !found && !textOnly {
			_, found = object.BinaryData[key]
		}
	case *corev1.Secret:
		_, found = object.Data[key]
	}
	return found
}

func keysOf(object Object) []string {
	if secret, ok := object.(*corev1.Secret); ok {
		return slices.Sorted(maps.Keys(secret.Data))
	}
	return slices.Sorted(maps.Keys(object.(*corev1.ConfigMap).Data))
}
