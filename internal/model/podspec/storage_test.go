package podspec_test

import (
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/model/podspec"
)

func TestAStorageRequestHoldsTheSpreadRule(t *testing.T) {
	files := func(name, filesystem string) placement.Pool {
		return placement.Pool{Name: name, Kind: placement.File, QuotaBytes: units.Gi, Filesystem: filesystem, FilesystemBytes: units.Gi}
	}
	node := placement.Node{Pools: []placement.Pool{files("a", "x"), files("b", "x"), files("c", "y")}}
	// A claim is named for its pool. One that ends in ! has its volume, and one that ends in - is not spread.
	for claims, fits := range map[string]bool{
		"a c": true, "a a": true, "a b-": true, "a! b! c": true,
		"a b": false, "a! b": false, "a c b!": false,
	} {
		pod := &corev1.Pod{}
		for name := range strings.FieldsSeq(claims) {
			pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{VolumeSource: corev1.VolumeSource{
				PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: name},
			}})
		}
		request, _ := podspec.StorageRequest(pod, func(name string) (podspec.Claim, error) {
			claim := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Name: name}}
			if !strings.HasSuffix(name, "-") {
				claim.Annotations = map[string]string{v1alpha1.SpreadAnnotation: "db"}
			}
			return podspec.Claim{Object: claim, Demand: placement.Demand{Name: name, ClaimName: name, Pool: name[:1]}, Settled: strings.HasSuffix(name, "!")}, nil
		})
		if _, err := placement.Fit(node, request); (err == nil) != fits {
			t.Errorf("claims %s give %v", claims, err)
		}
	}
}
