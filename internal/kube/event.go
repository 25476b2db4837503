package kube

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/record"
)

// recentEvents is how many events a recorder remembers, to count their repeats.
const recentEvents = 256

// Recorder returns client-go's event recorder, which writes in the background until ctx ends.
// It drops an event that the server rejects, or that it cannot deliver within about two minutes.
func (c *Client) Recorder(ctx context.Context, source corev1.EventSource) record.EventRecorder {
	events := record.NewBroadcaster(record.WithContext(ctx), record.WithCorrelatorOptions(record.CorrelatorOptions{LRUCacheSize: recentEvents}))
	events.StartRecordingToSink(eventSink{ctx, c.Events})
	return events.NewRecorder(c.scheme, source)
}

// eventSink writes under a context, and so behind its Fence. client-go's own sink takes none.
type eventSink struct {
	ctx    context.Context
	events Resource[*corev1.Event]
}

func (s eventSink) Create(e *corev1.Event) (*corev1.Event, error) { return s.events.Create(s.ctx, e) }
func (s eventSink) Update(e *corev1.Event) (*corev1.Event, error) { return s.events.Update(s.ctx, e) }

func (s eventSink) Patch(e *corev1.Event, patch []byte) (*corev1.Event, error) {
	return s.events.patch(s.ctx, e, types.StrategicMergePatchType, patch)
}
