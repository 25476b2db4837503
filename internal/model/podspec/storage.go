package podspec

import (
	"fmt"
	"hash/crc32"
	"reflect"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/validate/content"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/utils/ptr"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/model/podspec/check"
)

// ClaimName returns the name of the claim behind one of a pod's volumes, or "" if it has none.
func ClaimName(pod *corev1.Pod, v corev1.Volume) string {
	switch {
	case v.PersistentVolumeClaim != nil:
		return v.PersistentVolumeClaim.ClaimName
	case v.Ephemeral != nil:
		return pod.Name + "-" + v.Name
	}
	return ""
}

// ClaimNames returns the names of the claims that a pod uses, ephemeral ones included, sorted and each once.
func ClaimNames(pod *corev1.Pod) (names []string) {
	for _, v := range pod.Spec.Volumes {
		if name := ClaimName(pod, v); name != "" {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// Claim is one of a pod's claims, as a control plane finds it. The zero Claim is no concern of berth's.
type Claim struct {
	Object *corev1.PersistentVolumeClaim
	Demand placement.Demand
	// Settled means that it needs no space now, as when it has a volume. Only its Demand's Pool then counts.
	Settled bool
}

// SettledClaim returns a claim that has, or is getting, a volume in that pool.
func SettledClaim(claim *corev1.PersistentVolumeClaim, pool string) Claim {
	return Claim{Object: claim, Demand: placement.Demand{Pool: pool}, Settled: true}
}

// StorageRequest returns all that a pod asks of a node's pools: its claims, which lookUp finds
// by name, its disks by limit, and the spread rule. It fails only if lookUp does.
func StorageRequest(pod *corev1.Pod, lookUp func(name string) (Claim, error)) (placement.Request, error) {
	request := placement.Request{Disks: placement.DisksByLimit(pod)}
	for _, name := range ClaimNames(pod) {
		claim, err := lookUp(name)
		if err != nil {
			return placement.Request{}, err
		}
		if claim.Object == nil {
			continue
		}
		if !claim.Settled {
			request.Claims = append(request.Claims, claim.Demand)
		}
		if value := claim.Object.Annotations[v1alpha1.SpreadAnnotation]; value != "" {
			// Short, since each disk's capacity lists the groups that are on it.
			group := fmt.Sprintf("%08x", crc32.ChecksumIEEE([]byte(pod.Namespace+"/"+pod.Name+"/"+value)))
			request.Apart = append(request.Apart, placement.Apart{Group: group, ClaimName: name, Pool: claim.Demand.Pool, Settled: claim.Settled})
		}
	}
	return request, nil
}

// ValidateClaim is Validate for a PersistentVolumeClaim or its template, at root.
func ValidateClaim(claim *corev1.PersistentVolumeClaim, root *field.Path) field.ErrorList {
	var v validator
	v.Add(refusedFields(reflect.ValueOf(claim.Spec), root.Child("spec"), classify)...)
	v.claim(claim.Annotations, &claim.Spec, root)
	return v.Errs
}

func (v *validator) claim(annotations map[string]string, spec *corev1.PersistentVolumeClaimSpec, root *field.Path) {
	if class, ok := annotations[corev1.BetaStorageClassAnnotation]; ok && class != ptr.Deref(spec.StorageClassName, "") {
		v.Add(Refuse(root.Child("metadata", "annotations").Key(corev1.BetaStorageClassAnnotation), "the annotation chooses no class; set spec.storageClassName"))
	}
	path := root.Child("spec")
	modes := path.Child("accessModes")
	v.Require(modes, len(spec.AccessModes) > 0, "use [ReadWriteOnce]")
	for i := range spec.AccessModes {
		check.OneOf(&v.List, modes.Index(i), &spec.AccessModes[i], corev1.ReadWriteOnce, corev1.ReadWriteOncePod, corev1.ReadOnlyMany, corev1.ReadWriteMany)
	}
	shared := slices.ContainsFunc(spec.AccessModes, func(m corev1.PersistentVolumeAccessMode) bool { return m != corev1.ReadWriteOncePod })
	v.Forbid(modes, shared && slices.Contains(spec.AccessModes, corev1.ReadWriteOncePod), "ReadWriteOncePod cannot be set together with another mode; keep one")
	size, ok := spec.Resources.Requests[corev1.ResourceStorage]
	if at := path.Child("resources", "requests").Key("storage"); v.Require(at, ok, "give a size such as 10Gi") {
		v.Forbid(at, size.Sign() <= 0, "must be more than zero")
	}
	v.Optional(path.Child("storageClassName"), ptr.Deref(spec.StorageClassName, ""), content.IsDNS1123Subdomain)
	check.OneOf(&v.List, path.Child("volumeMode"), spec.VolumeMode, corev1.PersistentVolumeFilesystem, corev1.PersistentVolumeBlock)
	v.dataSource(spec, path)
}

func (v *validator) dataSource(spec *corev1.PersistentVolumeClaimSpec, path *field.Path) {
	at := path.Child("dataSource")
	if local, ref := spec.DataSource, spec.DataSourceRef; ref != nil {
		at = path.Child("dataSourceRef")
		v.Forbid(at, local != nil && (local.Kind != ref.Kind || local.Name != ref.Name), "it differs from dataSource; keep one")
	}
	if source, err := placement.DataSourceOf(&corev1.PersistentVolumeClaim{Spec: *spec}); err != nil {
		v.Add(Refuse(at, err.Error()))
	} else if source != nil {
		v.Require(at.Child("name"), source.Name != "", "")
	}
}

func (v *validator) ephemeral(volume corev1.Volume, path *field.Path) {
	template, at := volume.Ephemeral.VolumeClaimTemplate, path.Child("ephemeral", "volumeClaimTemplate")
	if !v.Require(at, template != nil, "") {
		return
	}
	v.templateMeta(&template.ObjectMeta, at.Child("metadata"))
	for f, value := range reflect.ValueOf(template.ObjectMeta).Fields() {
		name := jsonName(f)
		v.Forbid(at.Child("metadata", name), !isUnset(value) && !lists("labels annotations", name), "the template takes only labels and annotations; remove it")
	}
	v.claim(template.Annotations, &template.Spec, at)
	v.Forbid(path.Child("name"), len(v.podName+"-"+volume.Name) > content.DNS1123SubdomainMaxLength,
		"the claim is named POD-VOLUME, which would be over 253 characters; shorten a name")
}
