package standalone

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/node/agent"
	"berth.io/berth/internal/node/control"
	"berth.io/berth/internal/storage/archive"
)

// importClaim makes a new claim from an export. The claim is stored only once its volume is whole.
func (n *Node) importClaim(ctx context.Context, request control.ImportRequest, stream io.ReadCloser) (string, error) {
	request, from, err := agent.OpenImport(request, stream)
	if err != nil {
		return "", err
	}
	claim, objects := importedClaim(request, from.Header), n.store.Snapshot()
	taken := fmt.Errorf("claim %s/%s exists, and is never overwritten; give the import another name", claim.Namespace, claim.Name)
	if objects.At(manifest.KeyOf(claim)) != nil {
		return "", control.BadInput(taken)
	}
	demand, class, err := n.demandOf(claim, objects, n.agent.Volumes.Get)
	if err != nil {
		return "", control.BadInput(fmt.Errorf("%w; apply the StorageClass first, or give --class", err))
	}
	if demand, err = from.Fit(demand); err != nil {
		return "", control.BadInput(fmt.Errorf("StorageClass %q will not do: %w; give another --class", class.Name, err))
	}
	v, err := n.agent.ImportVolume(ctx, demand, from, stream)
	if err != nil {
		return "", err
	}
	n.changing.Lock()
	defer n.changing.Unlock()
	defer n.forgetUnclaimed()
	switch other, stored := n.store.Snapshot().At(manifest.KeyOf(claim)).(*corev1.PersistentVolumeClaim); {
	case !stored:
		err = n.put(bindTo(claim, class, v))
	case other.Spec.VolumeName != v.Name: // One that is applied just as the volume is finished gets it.
		err = taken
	}
	if err != nil {
		return "", errors.Join(err, n.agent.Volumes.Delete(context.WithoutCancel(ctx), v.Name))
	}
	return fmt.Sprintf("claim %s imported: %s in pool %s, as of %s", v.Binding(), units.Bytes(v.SizeBytes), v.Pool, from.Time.UTC().Format(time.RFC3339)), nil
}

func importedClaim(request control.ImportRequest, h archive.Header) *corev1.PersistentVolumeClaim {
	claim := stamp(&corev1.PersistentVolumeClaim{
		TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: "PersistentVolumeClaim"},
		ObjectMeta: metav1.ObjectMeta{Namespace: request.Namespace, Name: request.Claim, Annotations: map[string]string{manifest.ImportedAnnotation: "true"}},
		Spec: corev1.PersistentVolumeClaimSpec{
			AccessModes: []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce}, StorageClassName: &request.Class, VolumeMode: new(corev1.PersistentVolumeFilesystem),
			Resources: corev1.VolumeResourceRequirements{Requests: model.Volume{SizeBytes: h.SizeBytes}.Capacity()},
		},
	})
	if h.FSType == "" {
		claim.Spec.VolumeMode = new(corev1.PersistentVolumeBlock)
	}
	return claim
}
