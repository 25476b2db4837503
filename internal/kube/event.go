package kube

import (
	"cmp"
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
)

// longestMessage is the API's limit on an event's message.
const longestMessage = 1024

// Warn records a warning about an object of that kind in the core group.
func (c *Client) Warn(ctx context.Context, kind string, object metav1.Object, reason, message string) error {
	now := metav1.Now()
	_, err := c.Events.Create(ctx, &corev1.Event{
		ObjectMeta: metav1.ObjectMeta{Namespace: cmp.Or(object.GetNamespace(), metav1.NamespaceDefault), GenerateName: object.GetName() + "-"},
		InvolvedObject: corev1.ObjectReference{
			APIVersion: "v1", Kind: kind, Namespace: object.GetNamespace(), Name: object.GetName(), UID: object.GetUID(),
		},
		Type: corev1.EventTypeWarning, Reason: reason, Message: fmt.Sprintf("%.*s", longestMessage, message),
		Source: corev1.EventSource{Component: v1alpha1.CSIDriverName}, Count: 1, FirstTimestamp: now, LastTimestamp: now,
	})
	return err
}
