package kube

import (
	"context"
	"encoding/json"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/pager"
	"k8s.io/client-go/util/retry"
)

// callTimeout keeps a server that has stopped answering from holding a worker for good.
const callTimeout = 30 * time.Second

// Object is a pointer to an API object.
type Object interface {
	comparable
	metav1.Object
	runtime.Object
}

// Resource is the objects of one kind.
type Resource[T Object] struct {
	client          *rest.RESTClient
	name, namespace string
	fields, labels  string
	empty           func() T
}

func resource[S any, T interface {
	*S
	Object
}](client *rest.RESTClient, name string) Resource[T] {
	return Resource[T]{client: client, name: name, empty: func() T { return new(S) }}
}

// In narrows the resource to one namespace.
func (r Resource[T]) In(namespace string) Resource[T] {
	r.namespace = namespace
	return r
}

// Where narrows lists and caches to the objects whose field has that value.
func (r Resource[T]) Where(field, value string) Resource[T] {
	r.fields = fields.OneTermEqualSelector(field, value).String()
	return r
}

// Labelled narrows lists and caches to the objects that match a label selector.
func (r Resource[T]) Labelled(selector string) Resource[T] {
	r.labels = selector
	return r
}

// REST returns the client of the resource's group, for a library that makes its own calls.
func (r Resource[T]) REST() rest.Interface { return r.client }

func (r Resource[T]) request(verb string) *rest.Request {
	return r.client.Verb(verb).NamespaceIfScoped(r.namespace, r.namespace != "").Resource(r.name)
}

func (r Resource[T]) selection(options metav1.ListOptions) *rest.Request {
	options.FieldSelector, options.LabelSelector = r.fields, r.labels
	return r.request("GET").SpecificallyVersionedParams(&options, metav1.ParameterCodec, metav1.SchemeGroupVersion)
}

func (r Resource[T]) do(ctx context.Context, request *rest.Request) (none T, err error) {
	result := r.empty()
	if err := request.Timeout(callTimeout).Do(ctx).Into(result); err != nil {
		return none, err
	}
	return result, nil
}

// Get reads an object from the server.
func (r Resource[T]) Get(ctx context.Context, name string) (T, error) {
	return r.do(ctx, r.request("GET").Name(name))
}

// Find is Get, but returns nil for an object that does not exist.
func (r Resource[T]) Find(ctx context.Context, name string) (T, error) {
	object, err := r.Get(ctx, name)
	return object, IgnoreNotFound(err)
}

// List reads the objects from the server.
func (r Resource[T]) List(ctx context.Context) (objects []T, err error) {
	list, _, err := pager.New(r.page).List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, err
	}
	err = meta.EachListItem(list, func(item runtime.Object) error {
		objects = append(objects, item.(T))
		return nil
	})
	return objects, err
}

// Map is List, by Key.
func (r Resource[T]) Map(ctx context.Context) (map[string]T, error) {
	objects, err := r.List(ctx)
	byKey := make(map[string]T, len(objects))
	for _, object := range objects {
		byKey[Key(object)] = object
	}
	return byKey, err
}

func (r Resource[T]) page(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
	// Version 0 would allow a replica's old cache to undo what was seen before a restart.
	if options.ResourceVersion == "0" {
		options.ResourceVersion = ""
	}
	return r.selection(options).Do(ctx).Get()
}

// Create makes an object.
func (r Resource[T]) Create(ctx context.Context, object T) (T, error) {
	return r.do(ctx, r.In(object.GetNamespace()).request("POST").Body(object))
}

// CheckCreate fails as Create would, and changes nothing.
func (r Resource[T]) CheckCreate(ctx context.Context, object T) error {
	_, err := r.do(ctx, r.In(object.GetNamespace()).request("POST").Param("dryRun", metav1.DryRunAll).Body(object))
	return err
}

// Update replaces an object, unless it has changed since it was read.
func (r Resource[T]) Update(ctx context.Context, object T) (T, error) {
	return r.do(ctx, r.In(object.GetNamespace()).request("PUT").Name(object.GetName()).Body(object))
}

// UpdateStatus is Update for an object's status.
func (r Resource[T]) UpdateStatus(ctx context.Context, object T) (T, error) {
	return r.do(ctx, r.In(object.GetNamespace()).request("PUT").Name(object.GetName()).SubResource("status").Body(object))
}

// Delete deletes that very object, and no successor of the same name. One that is gone is no error.
func (r Resource[T]) Delete(ctx context.Context, object T) error {
	return r.delete(ctx, object, nil)
}

// ForceDelete is Delete with no grace period.
func (r Resource[T]) ForceDelete(ctx context.Context, object T) error {
	return r.delete(ctx, object, new(int64(0)))
}

func (r Resource[T]) delete(ctx context.Context, object T, grace *int64) error {
	options := &metav1.DeleteOptions{Preconditions: metav1.NewUIDPreconditions(string(object.GetUID())), GracePeriodSeconds: grace}
	err := r.In(object.GetNamespace()).request("DELETE").Name(object.GetName()).Body(options).Timeout(callTimeout).Do(ctx).Error()
	if apierrors.IsConflict(err) {
		return nil
	}
	return IgnoreNotFound(err)
}

// Token asks for a token of a service account.
func (c *Client) Token(ctx context.Context, namespace, account string, spec authenticationv1.TokenRequestSpec) (*authenticationv1.TokenRequest, error) {
	return c.tokens.do(ctx, c.tokens.In(namespace).request("POST").Name(account).SubResource("token").Body(&authenticationv1.TokenRequest{Spec: spec}))
}

// IgnoreNotFound returns err, unless it says that an object does not exist.
func IgnoreNotFound(err error) error {
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}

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
