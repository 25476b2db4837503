// Package server answers the kubelet's HTTP API, at upstream's paths. The API
// itself never asks who is calling: it is served on a root-only socket, or behind a Guard.
package server

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strconv"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/kubelet/internal/cri"
	"berth.io/berth/kubelet/internal/stats"
	"berth.io/berth/kubelet/internal/worker"
)

type api struct {
	// workers has the oldest first.
	workers func() []*worker.Worker
	runtime *cri.Runtime
}

// New returns the API's handler.
func New(workers func() []*worker.Worker, runtime *cri.Runtime, meter *stats.Meter) http.Handler {
	a, mux := api{workers, runtime}, http.NewServeMux()
	mux.HandleFunc("GET /containerLogs/{namespace}/{pod}/{container}", a.container(serveLog))
	mux.HandleFunc("/exec/{namespace}/{pod}/{container}", a.container(a.serveExec))
	mux.HandleFunc("/attach/{namespace}/{pod}/{container}", a.container(a.serveAttach))
	mux.HandleFunc("/portForward/{namespace}/{pod}", a.pod(a.servePortForward))
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "ok") })
	mux.HandleFunc("GET /pods", a.servePods)
	mux.HandleFunc("GET /pods/{$}", a.servePods)
	mux.HandleFunc("GET /stats/summary", func(w http.ResponseWriter, r *http.Request) { writeJSON(w, meter.Summary(r.Context())) })
	mux.HandleFunc("GET /metrics/resource", func(w http.ResponseWriter, r *http.Request) {
		stats.Metrics(meter.Summary(r.Context())).ServeHTTP(w, r)
	})
	return mux
}

// pod finds the newest pod of the name in the path.
func (a api) pod(serve func(http.ResponseWriter, *http.Request, *worker.Worker) error) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		for _, owner := range slices.Backward(a.workers()) {
			if pod := owner.Pod(); pod.Namespace == r.PathValue("namespace") && pod.Name == r.PathValue("pod") {
				if err := serve(w, r, owner); err != nil {
					http.Error(w, err.Error(), http.StatusBadRequest)
				}
				return
			}
		}
		http.Error(w, fmt.Sprintf("pod %s has not started yet", r.PathValue("pod")), http.StatusNotFound)
	}
}

// container gives serve the runs of the container in the path: the newest first, and at least one.
func (a api) container(serve func(http.ResponseWriter, *http.Request, []worker.Run) error) http.HandlerFunc {
	return a.pod(func(w http.ResponseWriter, r *http.Request, owner *worker.Worker) error {
		runs, err := owner.Runs(r.PathValue("container"))
		if err != nil {
			return err
		}
		return serve(w, r, runs)
	})
}

func (a api) servePods(w http.ResponseWriter, _ *http.Request) {
	list := corev1.PodList{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "PodList"}, Items: []corev1.Pod{}}
	for _, owner := range a.workers() {
		if pod := *owner.Pod(); pod.Name != "" {
			pod.Status = owner.Status()
			list.Items = append(list.Items, pod)
		}
	}
	writeJSON(w, &list)
}

func writeJSON[T any](w http.ResponseWriter, value *T) {
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(value) // Only a client that has gone makes it fail.
}

// query reads a request's parameters, and remembers those that are malformed.
type query struct {
	url.Values
	err error
}

func (q *query) flag(name string) bool { return q.Get(name) == "1" || q.Get(name) == "true" }

func (q *query) count(name string) *int64 {
	if !q.Has(name) {
		return nil
	}
	n, err := strconv.ParseInt(q.Get(name), 10, 64)
	if err != nil || n < 0 {
		q.err = errors.Join(q.err, fmt.Errorf("%s is %q, not a count", name, q.Get(name)))
	}
	return &n
}
