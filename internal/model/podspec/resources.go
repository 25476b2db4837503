package podspec

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/api/validate/content"
	"k8s.io/apimachinery/pkg/util/validation/field"
	resourcehelper "k8s.io/component-helpers/resource"

	"berth.io/berth/internal/model/allocatable"
)

func names(list corev1.ResourceList) []corev1.ResourceName { return slices.Sorted(maps.Keys(list)) }

func isExtended(name corev1.ResourceName) bool {
	_, ofClass := DeviceClassOf(name)
	return ofClass || strings.Contains(string(name), "/") && !strings.Contains(string(name), corev1.ResourceDefaultNamespacePrefix)
}

func isHugePages(name corev1.ResourceName) bool {
	return strings.HasPrefix(string(name), corev1.ResourceHugePagesPrefix)
}

func (v *validator) resources(r corev1.ResourceRequirements, path *field.Path) {
	limits, requests := path.Child("limits"), path.Child("requests")
	for _, name := range names(r.Limits) {
		v.amount(name, r.Limits[name], limits.Key(string(name)))
	}
	for _, name := range names(r.Requests) {
		request, at := r.Requests[name], requests.Key(string(name))
		limit, limited := r.Limits[name]
		// A request that was copied from a limit has been reported there.
		if limited && request.Cmp(limit) == 0 {
			continue
		}
		v.amount(name, request, at)
		what := "a device"
		if isHugePages(name) {
			what = "a size of huge page"
		}
		switch {
		case !isExtended(name) && !isHugePages(name):
			v.Forbid(at, limited && request.Cmp(limit) > 0, fmt.Sprintf("the request of %s is over the limit of %s", &request, &limit))
		case limited:
			v.Add(field.Forbidden(at, fmt.Sprintf("%s's request must equal its limit of %s; remove the request", what, &limit)))
		default:
			v.Add(field.Required(limits.Key(string(name)), what+" is asked for under limits"))
		}
	}
	all := slices.Concat(names(r.Limits), names(r.Requests))
	v.Forbid(path, slices.ContainsFunc(all, isHugePages) && !slices.Contains(all, corev1.ResourceCPU) && !slices.Contains(all, corev1.ResourceMemory),
		"huge pages need cpu or memory beside them")
}

func (v *validator) amount(name corev1.ResourceName, amount resource.Quantity, path *field.Path) {
	switch text := string(name); {
	case isExtended(name):
		v.Format(path, text, content.IsLabelKey)
		v.Forbid(path, strings.HasPrefix(text, corev1.DefaultResourceRequestsPrefix), `a resource's name cannot begin with "requests."`)
		v.Forbid(path, amount.MilliValue()%1000 != 0, "devices are counted in whole numbers")
	case isHugePages(name):
		v.Format(path, text, content.IsLabelKey)
		size := allocatable.PageSize(name)
		v.Forbid(path, size == 0 || amount.Value()%size != 0, "must be a whole number of pages, of a size such as hugepages-2Mi")
	case strings.Contains(text, "/"):
		v.Format(path, text, content.IsLabelKey)
	default:
		v.Forbid(path, !lists("cpu memory ephemeral-storage", text),
			"unknown resource; use cpu, memory, ephemeral-storage, or a device such as berth.io/fuse")
	}
	v.Forbid(path, amount.Sign() < 0, "must not be negative")
}

// ValidateOverhead checks that of a pod or a RuntimeClass.
func ValidateOverhead(overhead corev1.ResourceList, path *field.Path) field.ErrorList {
	var v validator
	v.resources(corev1.ResourceRequirements{Limits: overhead}, path)
	return v.Errs
}

// podResources checks the pod's overhead, and that its own resources cover its containers'.
func (v *validator) podResources(spec *field.Path) {
	v.Add(ValidateOverhead(v.spec.Overhead, spec.Child("overhead"))...)
	own, path := v.spec.Resources, spec.Child("resources")
	if own == nil {
		return
	}
	v.resources(*own, path)
	v.Forbid(path.Child("claims"), own.Claims != nil, "claims go to containers; name them in a container's resources")
	const unknown = "a pod's own resources are cpu, memory and huge pages; set this on a container"
	pod := &corev1.Pod{Spec: *v.spec}
	requested := resourcehelper.AggregateContainerRequests(pod, resourcehelper.PodResourcesOptions{})
	for _, name := range names(own.Requests) {
		request, sum, at := own.Requests[name], requested[name], path.Child("requests").Key(string(name))
		_, limited := own.Limits[name]
		v.Forbid(at, !limited && !resourcehelper.IsSupportedPodLevelResource(name), unknown)
		v.Forbid(at, sum.Cmp(request) > 0 && !sum.IsZero(), fmt.Sprintf("the containers together request %s, which is more", &sum))
	}
	for _, name := range names(own.Limits) {
		limit, at := own.Limits[name], path.Child("limits").Key(string(name))
		v.Forbid(at, !resourcehelper.IsSupportedPodLevelResource(name), unknown)
		for i, c := range v.spec.Containers {
			theirs, limited := c.Resources.Limits[name]
			v.Forbid(spec.Child("containers").Index(i).Child("resources", "limits").Key(string(name)), limited && theirs.Cmp(limit) > 0,
				fmt.Sprintf("it is over the pod's own limit of %s", &limit))
		}
	}
}

// defaultPodResources completes a pod's own resources from its containers', which have their defaults.
func defaultPodResources(pod *corev1.Pod) {
	own := pod.Spec.Resources
	if own == nil || len(own.Limits)+len(own.Requests) == 0 {
		return
	}
	fill := func(list *corev1.ResourceList, name corev1.ResourceName, amount resource.Quantity) {
		if resourcehelper.IsSupportedPodLevelResource(name) {
			setIfAbsent(list, name, amount)
		}
	}
	limits := resourcehelper.AggregateContainerLimits(pod, resourcehelper.PodResourcesOptions{})
	for name, sum := range limits {
		if _, requested := own.Requests[name]; isHugePages(name) && !requested {
			fill(&own.Limits, name, sum)
		}
	}
	for name, sum := range resourcehelper.AggregateContainerRequests(pod, resourcehelper.PodResourcesOptions{}) {
		if !isHugePages(name) {
			fill(&own.Requests, name, sum)
		}
	}
	for name, limit := range own.Limits {
		fill(&own.Requests, name, limit)
	}
	for name, request := range own.Requests {
		if sum := limits[name]; allLimit(&pod.Spec, name) && sum.Cmp(request) > 0 {
			fill(&own.Limits, name, sum)
		} else if allLimit(&pod.Spec, name) {
			fill(&own.Limits, name, request)
		}
	}
}

// allLimit reports whether every container has a limit of the resource.
func allLimit(spec *corev1.PodSpec, name corev1.ResourceName) bool {
	for c := range Containers(spec, nil) {
		if _, limited := c.Resources.Limits[name]; !limited {
			return false
		}
	}
	return true
}

// HugePagesOf returns the resource from which an emptyDir of that medium takes its pages,
// or "" if it is of another. The plain medium stands for the one size that the pod requests.
func HugePagesOf(spec *corev1.PodSpec, medium corev1.StorageMedium) (corev1.ResourceName, error) {
	size, sized := strings.CutPrefix(string(medium), string(corev1.StorageMediumHugePagesPrefix))
	if !sized && medium != corev1.StorageMediumHugePages {
		return "", nil
	}
	wanted := allocatable.PageSize(corev1.ResourceName(corev1.ResourceHugePagesPrefix + size))
	var found []corev1.ResourceName
	for _, list := range resourceLists(spec) {
		for _, name := range names(list) {
			if page := allocatable.PageSize(name); page > 0 && (!sized || page == wanted) && !slices.Contains(found, name) {
				found = append(found, name)
			}
		}
	}
	switch {
	case len(found) == 0:
		return "", fmt.Errorf("the pod has no limit of %s; add one, such as hugepages-2Mi", medium)
	case len(found) > 1:
		return "", fmt.Errorf("the pod has huge pages of %d sizes; name one, as in HugePages-2Mi", len(found))
	}
	return found[0], nil
}

// resourceLists returns the limits of the pod and of each container.
func resourceLists(spec *corev1.PodSpec) (all []corev1.ResourceList) {
	if spec.Resources != nil {
		all = append(all, spec.Resources.Limits)
	}
	for c := range Containers(spec, nil) {
		all = append(all, c.Resources.Limits)
	}
	return all
}

// refusedMedia finds the emptyDirs that could never be made.
func refusedMedia(spec *corev1.PodSpec, path *field.Path) (errs field.ErrorList) {
	for i, v := range spec.Volumes {
		if v.EmptyDir == nil || v.EmptyDir.Medium == corev1.StorageMediumDefault || v.EmptyDir.Medium == corev1.StorageMediumMemory {
			continue
		}
		at := path.Child("volumes").Index(i).Child("emptyDir", "medium")
		if name, err := HugePagesOf(spec, v.EmptyDir.Medium); err != nil {
			errs = append(errs, Refuse(at, err.Error()))
		} else if name == "" {
			errs = append(errs, Refuse(at, "an emptyDir is on disk, in memory or in huge pages; remove it, or use Memory or HugePages"))
		}
	}
	return errs
}
