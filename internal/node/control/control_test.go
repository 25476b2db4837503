package control_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"testing"

	"k8s.io/client-go/tools/remotecommand"

	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/host/kubeletdir"
	"berth.io/berth/internal/node/control"
	"berth.io/berth/internal/testbed"
)

func serve(t *testing.T, path string, handler http.Handler) {
	listener, err := socket.Listen(path)
	testbed.Check(t, err)
	testbed.Background(t, func(ctx context.Context) { testbed.WantError(t, socket.Serve(ctx, listener, handler), "") })
}

func TestACallKeepsItsErrorsTextAndWhoseFaultItIs(t *testing.T) {
	const route control.Route[string, string] = "/echo"
	root, mux := t.TempDir(), http.NewServeMux()
	failures := map[string]error{"input": fmt.Errorf("disk x: %w", control.BadInput(errors.New("no such disk"))), "node": errors.New("disk x: I/O error")}
	route.Handle(mux, func(_ context.Context, request string) (string, error) { return request, failures[request] })
	serve(t, control.Socket(root), mux)
	for request, want := range map[string]string{"fine": "fine <nil> false", "input": " disk x: no such disk true", "node": " disk x: I/O error false"} {
		reply, err := route.Call(t.Context(), root, request)
		_, bad := errors.AsType[control.InputError](err)
		testbed.WantEqual(t, request, fmt.Sprintf("%s %v %t", reply, err, bad), want)
	}
}

func TestAnAgentAloneAnswersOnlyItsOwnRoutes(t *testing.T) {
	const nodeRoute control.Route[string, string] = "/apply"
	root, mux := t.TempDir(), http.NewServeMux()
	control.ConfirmDisk.Handle(mux, func(context.Context, string) (control.Nothing, error) { return control.Nothing{}, nil })
	serve(t, control.AgentSocket(root), mux)
	_, err := control.ConfirmDisk.Call(t.Context(), root, "disk")
	testbed.Check(t, err)
	for _, state := range []string{"missing", "left by a berth that died"} {
		if _, err := nodeRoute.Call(t.Context(), root, ""); !errors.Is(err, control.ErrNotRunning) {
			t.Errorf("a socket that is %s gave %v", state, err)
		}
		testbed.Check(t, os.WriteFile(control.Socket(root), nil, 0o600))
	}
}

func TestAFeedSucceedsOnlyIfItsServerSaysSo(t *testing.T) {
	const feed control.Feed[string, int] = "/wipe"
	root, mux := t.TempDir(), http.NewServeMux()
	feed.Handle(mux, func(_ context.Context, ending string, report func(int)) error {
		report(0)
		report(50)
		switch ending {
		case "fail":
			return errors.New("I/O error")
		case "die":
			panic(http.ErrAbortHandler)
		}
		return nil
	})
	serve(t, control.Socket(root), mux)
	for ending, want := range map[string]string{"finish": "", "fail": "I/O error", "die": "stopped answering"} {
		var events []int
		testbed.WantError(t, feed.Follow(t.Context(), root, ending, func(event int) { events = append(events, event) }), want)
		testbed.WantEqual(t, "the events", events, []int{0, 50})
	}
}

func TestALogIsAskedForInTheKubeletsTerms(t *testing.T) {
	c := control.Container{Kubelet: kubeletdir.Dir(t.TempDir()), Namespace: "shop", Pod: "db", Name: "c"}
	serve(t, c.Kubelet.APISocket(), http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.FormValue("previous") == "true" {
			http.Error(w, "the container has no such earlier run", http.StatusBadRequest)
			return
		}
		fmt.Fprint(w, r.URL)
	}))
	log, err := c.Log(t.Context(), control.LogOptions{Follow: true, TailLines: new(int64(0))})
	testbed.Check(t, err)
	text, err := io.ReadAll(log)
	testbed.Check(t, err, log.Close())
	testbed.WantEqual(t, "the request", string(text), "/containerLogs/shop/db/c?follow=true&previous=false&tailLines=0&timestamps=false")
	_, err = c.Log(t.Context(), control.LogOptions{Previous: true})
	testbed.WantError(t, err, "no such earlier run")
}

func TestAnExecThatTheKubeletRefusesSaysWhy(t *testing.T) {
	c := control.Container{Kubelet: kubeletdir.Dir(t.TempDir()), Namespace: "shop", Pod: "db", Name: "c"}
	serve(t, c.Kubelet.APISocket(), http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		http.Error(w, "cannot run "+strings.Join(r.URL.Query()["command"], "|"), http.StatusBadRequest)
	}))
	testbed.WantError(t, c.Exec(t.Context(), []string{"sh", "-c", "a & b"}, remotecommand.StreamOptions{Stdout: io.Discard}), "cannot run sh|-c|a & b")
}
