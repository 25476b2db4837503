package kube

import (
	"context"
	"encoding/json"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
)

// ResourceClaim reads a claim from the server.
func (c *Client) ResourceClaim(ctx context.Context, namespace, name string) (*resourceapi.ResourceClaim, error) {
	return c.ResourceClaims.In(namespace).Get(ctx, name)
}

// ConfigMap reads a ConfigMap from the server.
func (c *Client) ConfigMap(ctx context.Context, namespace, name string) (*corev1.ConfigMap, error) {
	return c.ConfigMaps.In(namespace).Get(ctx, name)
}

// Evict deletes that very pod, unless a disruption budget forbids it. One that is gone is no error.
func (c *Client) Evict(ctx context.Context, pod *corev1.Pod) error {
	body, err := json.Marshal(policyv1.Eviction{
		TypeMeta: metav1.TypeMeta{APIVersion: "policy/v1", Kind: "Eviction"}, ObjectMeta: metav1.ObjectMeta{Namespace: pod.Namespace, Name: pod.Name},
		DeleteOptions: &metav1.DeleteOptions{Preconditions: metav1.NewUIDPreconditions(string(pod.UID))},
	})
	if err != nil {
		return err
	}
	request := c.Pods.In(pod.Namespace).request("POST").Name(pod.Name).SubResource("eviction").MaxRetries(0)
	return IgnoreNotFound(request.SetHeader("Content-Type", runtime.ContentTypeJSON).Body(body).Timeout(callTimeout).Do(ctx).Error())
}
