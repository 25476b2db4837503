// Package inspect lists a cluster's volumes and disks for people, in the
// terms that one node's listings use. It only reads.
package inspect

import (
	"cmp"
	"context"
	"slices"

	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model"
)

// Volumes lists the cluster's volumes, by claim.
func Volumes(ctx context.Context, client *kube.Client) (volumes []model.Volume, _ error) {
	objects, err := client.Volumes.List(ctx)
	for _, v := range objects {
		volumes = append(volumes, model.VolumeOf(v))
	}
	slices.SortStableFunc(volumes, func(a, b model.Volume) int {
		return cmp.Or(cmp.Compare(a.ClaimNamespace, b.ClaimNamespace), cmp.Compare(a.ClaimName, b.ClaimName))
	})
	return volumes, err
}
