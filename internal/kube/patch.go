package kube

import (
	"context"
	"encoding/json"

	"k8s.io/apimachinery/pkg/types"
)

// Patch applies a JSON merge patch to an object, or to a subresource of it.
func (r Resource[T]) Patch(ctx context.Context, object T, patch map[string]any, subresource ...string) error {
	body, err := json.Marshal(patch)
	if err != nil {
		return err
	}
	request := r.In(object.GetNamespace()).request("PATCH").SetHeader("Content-Type", string(types.MergePatchType))
	_, err = r.do(ctx, request.Name(object.GetName()).SubResource(subresource...).Body(body))
	return err
}
