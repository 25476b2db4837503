package server

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"net/http/httputil"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/cri-streaming/pkg/streaming/remotecommand"

	"berth.io/berth/kubelet/internal/cri"
	"berth.io/berth/kubelet/internal/logs"
	"berth.io/berth/kubelet/internal/worker"
)

var errNotRunning = errors.New("the container is not running")

func (a api) serveExec(w http.ResponseWriter, r *http.Request, runs []worker.Run) error {
	if !runs[0].Running {
		return errNotRunning
	}
	q := query{Values: r.URL.Query()}
	name, err := a.runtime.Name(r.Context())
	if err != nil {
		return err
	}
	if cri.IsContainerd(name) && !q.flag("tty") {
		streams := remotecommand.Options{Stdin: q.flag("input"), Stdout: q.flag("output"), Stderr: q.flag("error")}
		if streams == (remotecommand.Options{}) || !q.Has("command") {
			return errors.New("exec needs a command, and one of input, output and error")
		}
		serveCommand(w, r, a.runtime, runs[0].ID, q.Values["command"], streams)
		return nil
	}
	location, err := a.runtime.ExecStream(r.Context(), &runtimeapi.ExecRequest{
		ContainerId: runs[0].ID, Cmd: q.Values["command"],
		Stdin: q.flag("input"), Stdout: q.flag("output"), Stderr: q.flag("error") && !q.flag("tty"), Tty: q.flag("tty"),
	})
	if err != nil {
		return err
	}
	return relay(w, r, location)
}

func (a api) serveAttach(w http.ResponseWriter, r *http.Request, runs []worker.Run) error {
	if !runs[0].Running {
		return errNotRunning
	}
	q := query{Values: r.URL.Query()}
	location, err := a.runtime.AttachStream(r.Context(), &runtimeapi.AttachRequest{
		ContainerId: runs[0].ID, Stdin: q.flag("input"), Stdout: q.flag("output"), Stderr: q.flag("error") && !q.flag("tty"), Tty: q.flag("tty"),
	})
	if err != nil {
		return err
	}
	return relay(w, r, location)
}

// servePortForward is told the ports beforehand only by WebSocket clients.
func (a api) servePortForward(w http.ResponseWriter, r *http.Request, owner *worker.Worker) error {
	sandbox, running := owner.State().Sandbox()
	if !running {
		return errors.New("the pod is not running")
	}
	request := &runtimeapi.PortForwardRequest{PodSandboxId: sandbox.ID}
	for _, list := range r.URL.Query()["port"] {
		for text := range strings.SplitSeq(list, ",") {
			port, err := strconv.ParseUint(text, 10, 16)
			if err != nil || port == 0 {
				return fmt.Errorf("port is %q, not from 1 to 65535", text)
			}
			request.Port = append(request.Port, int32(port))
		}
	}
	location, err := a.runtime.PortForwardStream(r.Context(), request)
	if err != nil {
		return err
	}
	return relay(w, r, location)
}

// relay passes the connection on to the runtime's streaming server.
func relay(w http.ResponseWriter, r *http.Request, location string) error {
	target, err := url.Parse(location)
	if err != nil {
		return err
	}
	proxy := httputil.ReverseProxy{
		Rewrite: func(request *httputil.ProxyRequest) {
			request.Out.URL, request.Out.Host = target, ""
			request.Out.Header.Del("Authorization")
		},
		Transport: &http.Transport{DisableKeepAlives: true},
	}
	proxy.ServeHTTP(w, r)
	return nil
}

// serveLog also takes the parameter "attempt", which names a run by its restart count.
func serveLog(w http.ResponseWriter, r *http.Request, runs []worker.Run) error {
	q := query{Values: r.URL.Query()}
	options := logs.Options{Follow: q.flag("follow"), Timestamps: q.flag("timestamps"), TailLines: q.count("tailLines"), LimitBytes: q.count("limitBytes")}
	if seconds := q.count("sinceSeconds"); seconds != nil {
		options.Since = time.Unix(time.Now().Unix()-*seconds, 0)
	}
	if q.Has("sinceTime") && options.Since.UnmarshalText([]byte(q.Get("sinceTime"))) != nil {
		return fmt.Errorf("sinceTime is %q, not an RFC 3339 time", q.Get("sinceTime"))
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
	out := bufio.NewWriterSize(w, 64<<10)
	options.Idle = func() error { return errors.Join(out.Flush(), http.NewResponseController(w).Flush()) }
	_ = options.Idle() // A client that has gone ends the request's context.
	err := logs.Read(r.Context(), runs[i].LogFile, options, runs[i].Exited, out, out)
	_ = options.Idle()
	if err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, context.Canceled) {
		panic(http.ErrAbortHandler) // The status has been sent, so only a broken reply can say it.
	}
	return nil
}
