package kube

import (
	"context"
	"encoding/json"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/util/retry"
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

// Edit reads an object, has change alter it, and updates it, again and again while another gets in between.
func (r Resource[T]) Edit(ctx context.Context, name string, change func(T)) error {
	return retry.RetryOnConflict(retry.DefaultRetry, func() error {
		object, err := r.Get(ctx, name)
		if err == nil {
			change(object)
			_, err = r.Update(ctx, object)
		}
		return err
	})
}
