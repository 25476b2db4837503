package control

import (
	"context"
	"io"
	"net/http"
	"net/url"
	"strconv"

	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/host/kubeletdir"
)

// Container is a container, as reached through its kubelet.
type Container struct {
	Kubelet              kubeletdir.Dir
	Namespace, Pod, Name string
}

func (c Container) url(verb string, query url.Values) *url.URL {
	return &url.URL{Scheme: "http", Host: "kubelet", Path: "/" + verb + "/" + c.Namespace + "/" + c.Pod + "/" + c.Name, RawQuery: query.Encode()}
}

// LogOptions chooses a part of a container's log.
type LogOptions struct {
	Follow, Timestamps, Previous bool
	// Attempt names a run by its restart count.
	Attempt, TailLines, SinceSeconds *int64
}

// Log opens the container's log.
func (c Container) Log(ctx context.Context, o LogOptions) (io.ReadCloser, error) {
	query := url.Values{
		"follow": {strconv.FormatBool(o.Follow)}, "timestamps": {strconv.FormatBool(o.Timestamps)}, "previous": {strconv.FormatBool(o.Previous)},
	}
	for name, count := range map[string]*int64{"attempt": o.Attempt, "tailLines": o.TailLines, "sinceSeconds": o.SinceSeconds} {
		if count != nil {
			query.Set(name, strconv.FormatInt(*count, 10))
		}
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, c.url("containerLogs", query).String(), nil)
	if err != nil {
		return nil, err
	}
	response, err := socket.HTTPTransport(c.Kubelet.APISocket()).RoundTrip(request)
	if err != nil {
		return nil, err
	}
	return bodyOf(response)
}
