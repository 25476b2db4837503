package kube

import (
	"context"
	"net/http"
)

// Fence returns a context that ends when its owner loses the right to write. It
// is asked before each write, so it can notice a deadline that no timer has yet.
type Fence func() context.Context

type fenceKey struct{}

// WithFence makes every Client refuse the writes made under ctx, and abort those in
// flight, once the fence's context has ended. This outlasts context.WithoutCancel.
func WithFence(ctx context.Context, fence Fence) context.Context {
	return context.WithValue(ctx, fenceKey{}, fence)
}

// fencing is the transport that applies a request's Fence.
type fencing struct{ http.RoundTripper }

func (f fencing) RoundTrip(r *http.Request) (*http.Response, error) {
	if fence, ok := r.Context().Value(fenceKey{}).(Fence); ok && r.Method != http.MethodGet {
		allowed := fence()
		if err := context.Cause(allowed); err != nil {
			return nil, err
		}
		ctx, abort := context.WithCancel(r.Context()) // Otherwise it ends with the call's own timeout.
		defer context.AfterFunc(allowed, abort)()
		r = r.WithContext(ctx)
	}
	return f.RoundTripper.RoundTrip(r)
}
