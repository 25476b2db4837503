package kube

import (
	"context"
	"encoding/json"

	"k8s.io/apimachinery/pkg/types"
)

// Patch applies a JSON merge patch to an object, or to a subresource of it.
func (r Resource[T]) Patch(ctx context.Context, object T, patch map[string]any, subresource ...string) error {
	body, err := json.Marshal(patch)
	if err == nil {
		_, err = r.patch(ctx, object, types.MergePatchType, body, subresource...)
	}
	return err
}

// Annotate sets one annotation, or removes it if value is empty, unless the
// object has changed since it was read. The object may be one that a cache has trimmed.
func (r Resource[T]) Annotate(ctx context.Context, object T, key, value string) error {
	annotations := map[string]any{key: nil}
	if value != "" {
		annotations[key] = value
	}
	return r.Patch(ctx, object, map[string]any{"metadata": map[string]any{"resourceVersion": object.GetResourceVersion(), "annotations": annotations}})
}

func (r Resource[T]) patch(ctx context.Context, object T, kind types.PatchType, body []byte, subresource ...string) (T, error) {
	request := r.In(object.GetNamespace()).request("PATCH").SetHeader("Content-Type", string(kind))
	return r.do(ctx, request.Name(object.GetName()).SubResource(subresource...).Body(body))
}
