package backup

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model/placement"
)

// Source is one claim of a backup, which a volume is made from. It is in the volume's own namespace.
type Source struct{ Policy, ID, Claim string }

const sourcePrefix = "backup:"

// String returns what the volume's record has as its source.
func (s Source) String() string { return sourcePrefix + s.Policy + ":" + s.ID + ":" + s.Claim }

// ParseSource undoes String.
func ParseSource(text string) (Source, bool) {
	rest, isBackup := strings.CutPrefix(text, sourcePrefix)
	if parts := strings.Split(rest, ":"); isBackup && len(parts) == 3 {
		return Source{parts[0], parts[1], parts[2]}, true
	}
	return Source{}, false
}

// AsFiles says whether a claim is stored as its files, and not as its image.
func AsFiles(c v1alpha1.BackupClaim) bool { return c.FSType != "" && !c.Encrypted }

// OriginOf returns what placing a copy of a backed-up claim takes.
func OriginOf(source Source, c v1alpha1.BackupClaim) placement.Origin {
	origin := placement.Origin{Name: source.String(), SizeBytes: c.SizeBytes, FSType: c.FSType, Encrypted: c.Encrypted, SectorBytes: uint32(c.SectorBytes)}
	if origin.Files = AsFiles(c); origin.Files {
		origin.SizeBytes = c.UsedBytes
	}
	return origin
}

// Origin is placement.Sources for a data source that names a Backup, which may be nil.
func Origin(b *v1alpha1.Backup, source placement.DataSource) (placement.Origin, error) {
	switch {
	case b == nil:
		return placement.Origin{}, fmt.Errorf("does not exist in namespace %q", source.Namespace)
	case !b.Status.Ended():
		return placement.Origin{}, placement.ErrSourcePending
	case b.Status.Phase == v1alpha1.BackupExpired:
		return placement.Origin{}, fmt.Errorf("has expired under BackupPolicy %q", b.Status.Policy)
	case b.Status.Phase == v1alpha1.BackupFailed:
		return placement.Origin{}, fmt.Errorf("has failed: %s", b.Status.Message)
	}
	claims := b.Status.Claims
	i := slices.IndexFunc(claims, func(c v1alpha1.BackupClaim) bool { return c.Name == cmp.Or(source.BackupClaim, source.For) })
	if i < 0 && (len(claims) != 1 || source.BackupClaim != "") {
		return placement.Origin{}, fmt.Errorf("has the claims %s; name one of them in the annotation %s", strings.Join(Names(claims), ", "), v1alpha1.BackupClaimAnnotation)
	}
	c := claims[max(0, i)]
	return OriginOf(Source{b.Status.Policy, b.Status.ID, c.Name}, c), nil
}

// Names returns the names of the claims.
func Names(claims []v1alpha1.BackupClaim) (names []string) {
	for _, c := range claims {
		names = append(names, c.Name)
	}
	return names
}

// Describe returns what a backup is to keep of a claim.
func Describe(claim *corev1.PersistentVolumeClaim, volume string) v1alpha1.BackupClaim {
	c := v1alpha1.BackupClaim{
		Name: claim.Name, Labels: claim.Labels, AccessModes: claim.Spec.AccessModes, Class: *cmp.Or(claim.Spec.StorageClassName, new("")),
		Volume: volume, RequestBytes: placement.Quantity(*claim.Spec.Resources.Requests.Storage()), Annotations: maps.Clone(claim.Annotations),
	}
	maps.DeleteFunc(c.Annotations, func(key, _ string) bool {
		return !strings.HasPrefix(key, v1alpha1.GroupVersion.Group+"/") || key == v1alpha1.BackupClaimAnnotation
	})
	return c
}

// ClaimFor returns a claim like one of a Backup's, which is restored from that.
func ClaimFor(b *v1alpha1.Backup, c v1alpha1.BackupClaim) *corev1.PersistentVolumeClaim {
	claim := &corev1.PersistentVolumeClaim{
		TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: "PersistentVolumeClaim"},
		ObjectMeta: metav1.ObjectMeta{Namespace: b.Namespace, Name: c.Name, Labels: c.Labels, Annotations: maps.Clone(c.Annotations)},
		Spec: corev1.PersistentVolumeClaimSpec{
			AccessModes: c.AccessModes, VolumeMode: new(corev1.PersistentVolumeFilesystem),
			DataSourceRef: &corev1.TypedObjectReference{APIGroup: &v1alpha1.GroupVersion.Group, Kind: "Backup", Name: b.Name},
		},
	}
	metav1.SetMetaDataAnnotation(&claim.ObjectMeta, v1alpha1.BackupClaimAnnotation, c.Name)
	if c.Class != "" {
		claim.Spec.StorageClassName = &c.Class
	}
	if c.FSType == "" {
		claim.Spec.VolumeMode = new(corev1.PersistentVolumeBlock)
	}
	// The request is kept where it can be, so that the claim's own manifest still applies.
	bytes := c.RequestBytes
	if !AsFiles(c) || c.UsedBytes > bytes {
		bytes = max(bytes, c.SizeBytes)
	}
	claim.Spec.Resources.Requests = corev1.ResourceList{corev1.ResourceStorage: *resource.NewQuantity(bytes, resource.BinarySI)}
	return claim
}
