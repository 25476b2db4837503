package rig

import (
	"bufio"
	"io"
	"net/http"
	"path"
	"strings"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/kube"
)

// anyNode stands, in a Pool's directory, for the name of the node that reads it.
// The agents share one filesystem, and each would take the others' files for its own.
const anyNode = "any-node"

func (r *Rig) agentClient(node string) *kube.Client {
	config := r.plane.Admin(r.t)
	config.Wrap(func(next http.RoundTripper) http.RoundTripper { return localPools{next, node} })
	client, err := kube.New(config)
	r.Must(err)
	return client
}

type localPools struct {
	next http.RoundTripper
	node string
}

func (l localPools) RoundTrip(request *http.Request) (*http.Response, error) {
	response, err := l.next.RoundTrip(request)
	if err == nil && path.Base(request.URL.Path) == v1alpha1.PoolResource {
		response.Body = &localBody{Closer: response.Body, lines: bufio.NewReader(response.Body), node: l.node}
	}
	return response, err
}

// localBody goes line by line, since a watch sends one event on each.
type localBody struct {
	io.Closer
	lines      *bufio.Reader
	node, rest string
}

func (b *localBody) Read(p []byte) (int, error) {
	if b.rest == "" {
		line, err := b.lines.ReadString('\n')
		if line == "" {
			return 0, err
		}
		b.rest = strings.ReplaceAll(line, anyNode, b.node)
	}
	n := copy(p, b.rest)
	b.rest = b.rest[n:]
	return n, nil
}
