// Package server answers the kubelet's HTTP API for logs and exec, at upstream's
// paths. It never decides who may ask: that is up to whoever serves it.
package server

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"net/http/httputil"
	"net/url"
	"slices"
	"strconv"
	"time"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"berth.io/berth/kubelet/internal/cri"
	"berth.io/berth/kubelet/internal/logs"
	"berth.io/berth/kubelet/internal/worker"
)

// Finder returns the runs of a container, the newest first, and at least one.
type Finder func(namespace, pod, container string) ([]worker.Run, error)

// New returns the API's handler.
func New(find Finder, runtime *cri.Runtime) http.Handler {
	mux := http.NewServeMux()
	route := func(pattern string, serve func(http.ResponseWriter, *http.Request, []worker.Run) error) {
		mux.HandleFunc(pattern+"/{namespace}/{pod}/{container}", func(w http.ResponseWriter, r *http.Request) {
			runs, err := find(r.PathValue("namespace"), r.PathValue("pod"), r.PathValue("container"))
			if err != nil {
				http.Error(w, err.Error(), http.StatusNotFound)
			} else if err := serve(w, r, runs); err != nil {
				http.Error(w, err.Error(), http.StatusBadRequest)
			}
		})
	}
	route("GET /containerLogs", serveLog)
	route("/exec", func(w http.ResponseWriter, r *http.Request, runs []worker.Run) error {
		return serveExec(w, r, runs[0], runtime)
	})
	return mux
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

// serveLog also takes the parameter "attempt", which names a run by its restart count.
func serveLog(w http.ResponseWriter, r *http.Request, runs []worker.Run) error {
	q := query{Values: r.URL.Query()}
	options := logs.Options{Follow: q.flag("follow"), Timestamps: q.flag("timestamps"), TailLines: q.count("tailLines"), LimitBytes: q.count("limitBytes")}
	if seconds := q.count("sinceSeconds"); seconds != nil {
		options.Since = time.Unix(time.Now().Unix()-*seconds, 0)
	}
	i := 0
	if attempt := q.count("attempt"); attempt != nil {
		i = slices.IndexFunc(runs, func(run worker.Run) bool { return int64(run.Attempt) == *attempt })
	} else if q.flag("previous") {
		i = slices.IndexFunc(runs, func(run worker.Run) bool { return !run.Running })
	}
	if q.err != nil {
		return q.err
	}
	if i < 0 {
		return errors.New("the container has no such earlier run")
	}
	w.Header().Set("Content-Type", "text/plain")
	out := flusher{w, http.NewResponseController(w)}
	_ = out.control.Flush() // A client that has gone ends the request's context.
	err := logs.Read(r.Context(), runs[i].LogFile, options, runs[i].Exited, out, out)
	if err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, context.Canceled) {
		panic(http.ErrAbortHandler) // The status has been sent, so only a broken reply can say it.
	}
	return nil
}

type flusher struct {
	io.Writer
	control *http.ResponseController
}

func (f flusher) Write(p []byte) (int, error) {
	n, err := f.Writer.Write(p)
	return n, errors.Join(err, f.control.Flush())
}

// serveExec passes the connection on to the runtime's streaming server.
func serveExec(w http.ResponseWriter, r *http.Request, run worker.Run, runtime *cri.Runtime) error {
	if !run.Running {
		return errors.New("the container is not running")
	}
	q := query{Values: r.URL.Query()}
	location, err := runtime.ExecStream(r.Context(), &runtimeapi.ExecRequest{
		ContainerId: run.ID, Cmd: q.Values["command"],
		Stdin: q.flag("input"), Stdout: q.flag("output"), Stderr: q.flag("error") && !q.flag("tty"), Tty: q.flag("tty"),
	})
	if err != nil {
		return err
	}
	target, err := url.Parse(location)
	if err != nil {
		return err
	}
	proxy := httputil.ReverseProxy{
		Rewrite:   func(request *httputil.ProxyRequest) { request.Out.URL, request.Out.Host = target, "" },
		Transport: &http.Transport{DisableKeepAlives: true},
	}
	proxy.ServeHTTP(w, r)
	return nil
}
