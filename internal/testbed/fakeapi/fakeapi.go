// Package fakeapi stands in for an API server in unit tests. It stores, lists and watches objects,
// and refuses a write of a stale version. It knows no selectors, patches, validation or
// subresources, so a write of the status replaces the whole object.
package fakeapi

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"sync"
	"testing"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"

	"berth.io/berth/internal/kube"
)

// kinds maps the resources that it serves to their kinds.
var kinds = map[string]string{
	"volumes": "Volume", "nodestorages": "NodeStorage", "nodes": "Node", "pods": "Pod", "leases": "Lease", "storageclasses": "StorageClass",
	"persistentvolumes": "PersistentVolume", "persistentvolumeclaims": "PersistentVolumeClaim", "csistoragecapacities": "CSIStorageCapacity",
	"snapshotpolicies": "SnapshotPolicy", "backuppolicies": "BackupPolicy", "backups": "Backup",
	"volumemoves": "VolumeMove", "validatingwebhookconfigurations": "ValidatingWebhookConfiguration",
}

type change struct {
	Type   watch.EventType            `json:"type"`
	Object *unstructured.Unstructured `json:"object"`
}

type server struct {
	mu sync.Mutex
	// history has every change. An object's version is its place there, from 1.
	history []change
	changed chan struct{}
}

// New returns the client of a server that lasts as long as the test.
func New(t *testing.T) *kube.Client {
	listener := httptest.NewServer(&server{changed: make(chan struct{})})
	t.Cleanup(listener.Close)
	client, err := kube.New(&rest.Config{Host: listener.URL})
	if err != nil {
		t.Fatal(err)
	}
	return client
}

// target is what a request's path names.
type target struct{ version, kind, namespace, name string }

func parse(path string) (to target) {
	parts := strings.Split(path, "/")[2:]
	if to.version, parts = parts[0], parts[1:]; strings.HasPrefix(path, "/apis/") {
		to.version, parts = to.version+"/"+parts[0], parts[1:]
	}
	if parts[0] == "namespaces" {
		to.namespace, parts = parts[1], parts[2:]
	}
	to.kind, to.name = kinds[parts[0]], append(parts, "")[1]
	return to
}

func (s *server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Content-Type", runtime.ContentTypeJSON)
	switch to, query := parse(r.URL.Path), r.URL.Query(); {
	case to.kind == "":
		w.WriteHeader(http.StatusNotFound)
	case query.Has("sendInitialEvents"):
		w.WriteHeader(http.StatusBadRequest) // The client then lists.
	case query.Has("watch"):
		s.watch(w, r, to)
	default:
		body, _ := io.ReadAll(r.Body) // A body that is cut short does not decode.
		reply, status := s.answer(r.Method, to, body)
		if w.WriteHeader(status); reply != nil {
			_ = json.NewEncoder(w).Encode(reply) // It fails only if the caller has gone.
		}
	}
}

func (s *server) watch(w http.ResponseWriter, r *http.Request, to target) {
	seen, _ := strconv.Atoi(r.URL.Query().Get("resourceVersion")) // Without one it starts at the beginning.
	for r.Context().Err() == nil {
		s.mu.Lock()
		news, changed := s.history[seen:], s.changed
		s.mu.Unlock()
		for _, c := range news {
			if seen++; c.Object.GetKind() == to.kind {
				_ = json.NewEncoder(w).Encode(c) // It fails only if the caller has gone.
			}
		}
		w.(http.Flusher).Flush()
		select {
		case <-changed:
		case <-r.Context().Done():
		}
	}
}

func (s *server) objects(kind string) map[string]*unstructured.Unstructured {
	objects := map[string]*unstructured.Unstructured{}
	for _, c := range s.history {
		if key := c.Object.GetNamespace() + "/" + c.Object.GetName(); c.Object.GetKind() == kind {
			if objects[key] = c.Object; c.Type == watch.Deleted {
				delete(objects, key)
			}
		}
	}
	return objects
}

func (s *server) answer(method string, to target, body []byte) (reply any, status int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	objects, sent := s.objects(to.kind), new(unstructured.Unstructured)
	if method == http.MethodPost || method == http.MethodPut {
		if typed, _, err := scheme.Codecs.UniversalDeserializer().Decode(body, nil, nil); err == nil {
			body, _ = json.Marshal(typed) // It was protobuf, and an API type always encodes.
		}
		if json.Unmarshal(body, &sent.Object) != nil {
			return nil, http.StatusBadRequest
		}
		sent.SetAPIVersion(to.version)
		sent.SetKind(to.kind)
		to.name = sent.GetName()
	}
	switch stored := objects[to.namespace+"/"+to.name]; {
	case to.name == "":
		var items []*unstructured.Unstructured
		for _, object := range objects {
			items = append(items, object)
		}
		metadata := map[string]string{"resourceVersion": strconv.Itoa(len(s.history))}
		return map[string]any{"apiVersion": to.version, "kind": to.kind + "List", "metadata": metadata, "items": items}, http.StatusOK
	case method == http.MethodPost && stored == nil:
		sent.SetUID(types.UID(fmt.Sprint("uid-", len(s.history))))
		return s.commit(watch.Added, sent), http.StatusCreated
	case stored == nil:
		return nil, http.StatusNotFound
	case method == http.MethodGet:
		return stored, http.StatusOK
	case method == http.MethodDelete:
		return s.commit(watch.Deleted, stored.DeepCopy()), http.StatusOK
	case method == http.MethodPut && sent.GetResourceVersion() == stored.GetResourceVersion():
		return s.commit(watch.Modified, sent), http.StatusOK
	}
	return nil, http.StatusConflict
}

func (s *server) commit(how watch.EventType, object *unstructured.Unstructured) *unstructured.Unstructured {
	object.SetResourceVersion(strconv.Itoa(len(s.history) + 1))
	s.history = append(s.history, change{how, object})
	close(s.changed)
	s.changed = make(chan struct{})
	return object
}
