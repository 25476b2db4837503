package server_test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"berth.io/berth/internal/testbed"
	"berth.io/berth/kubelet/internal/server"
	"berth.io/berth/kubelet/internal/testbed/stubnode"
)

// newAPI serves a pod p whose container db has been restarted, whose done has ended, and whose late has not started.
func newAPI(t *testing.T) (*stubnode.Node, http.Handler) {
	n := stubnode.New(t)
	w := n.Start(stubnode.Pod(t, "p", "restartPolicy: OnFailure, containers: [{name: db}, {name: done}, {name: late, image: absent, imagePullPolicy: Never}]"))
	w.Await(func(s corev1.PodStatus) bool { return len(s.ContainerStatuses) > 0 && s.ContainerStatuses[1].Ready })
	n.Stub.Exit("done", 0)
	n.Stub.Exit("db", 1)
	w.Await(func(s corev1.PodStatus) bool {
		return s.ContainerStatuses[0].RestartCount == 1 && s.ContainerStatuses[0].Ready
	})
	runs, err := w.Runs("db")
	testbed.Check(t, err)
	for _, run := range runs {
		text := fmt.Appendf(nil, "2020-01-01T00:00:00Z stdout F old %d\n2021-01-01T00:00:00Z stderr F new %[1]d\n", run.Attempt)
		testbed.Check(t, os.WriteFile(run.LogFile, text, 0o600))
	}
	return n, server.New(n.Workers, n.Runtime, nil)
}

func ask(api http.Handler, request *http.Request) *httptest.ResponseRecorder {
	reply := httptest.NewRecorder()
	api.ServeHTTP(reply, request)
	return reply
}

func get(path string) *http.Request { return httptest.NewRequest(http.MethodGet, path, nil) }

func TestLogOptionsChooseTheRunAndItsLines(t *testing.T) {
	_, api := newAPI(t)
	for query, want := range map[string]string{
		"": "old 1\nnew 1\n", "previous=true": "old 0\nnew 0\n", "attempt=0&follow=1": "old 0\nnew 0\n",
		"tailLines=1": "new 1\n", "limitBytes=3": "old", "sinceTime=2020-06-01T00:00:00Z": "new 1\n", "sinceSeconds=60": "",
	} {
		if reply := ask(api, get("/containerLogs/default/p/db?"+query)); reply.Code != http.StatusOK || reply.Body.String() != want {
			t.Errorf("%q gives %d %q, want %q", query, reply.Code, reply.Body, want)
		}
	}
}

func TestARequestThatCannotBeServedSaysWhy(t *testing.T) {
	_, api := newAPI(t)
	for path, want := range map[string]string{
		"/containerLogs/other/p/db":                   "404 pod p has not started yet",
		"/containerLogs/default/p/web":                `400 pod p has no container "web"`,
		"/containerLogs/default/p/late":               "400 container late of pod p has not started yet",
		"/containerLogs/default/p/db?attempt=7":       "400 the container has no such earlier run",
		"/containerLogs/default/p/db?tailLines=-1":    `400 tailLines is "-1"`,
		"/containerLogs/default/p/db?sinceTime=today": `400 sinceTime is "today"`,
		"/exec/default/p/done?command=sh&output=1":    "400 the container is not running",
		"/attach/default/p/done?output=1":             "400 the container is not running",
		"/portForward/default/p?port=80,70000":        `400 port is "70000"`,
	} {
		reply := ask(api, get(path))
		if got := fmt.Sprint(reply.Code, " ", reply.Body); !strings.HasPrefix(got, want) {
			t.Errorf("%s gives %q, want %q", path, got, want)
		}
	}
}

func TestPodsAreListedWithTheirCurrentStatus(t *testing.T) {
	_, api := newAPI(t)
	var list corev1.PodList
	testbed.Check(t, json.NewDecoder(ask(api, get("/pods")).Body).Decode(&list))
	if list.Kind != "PodList" || len(list.Items) != 1 || list.Items[0].Status.ContainerStatuses[0].RestartCount != 1 {
		t.Errorf("the list is %v", &list)
	}
}

func TestAStreamIsRelayedToTheRuntimeWithoutTheCallersToken(t *testing.T) {
	n, api := newAPI(t)
	streams := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintf(w, "%s %q", r.URL.Path, r.Header.Get("Authorization"))
	}))
	defer streams.Close()
	n.Stub.Intercept(func(request any) (any, error) {
		if exec, ok := request.(*runtimeapi.ExecRequest); ok {
			return &runtimeapi.ExecResponse{Url: fmt.Sprintf("%s/%s/tty=%t/stderr=%t", streams.URL, strings.Join(exec.Cmd, "+"), exec.Tty, exec.Stderr)}, nil
		}
		return nil, nil
	})
	request := get("/exec/default/p/db?command=sh&command=-i&tty=1&output=1&error=1")
	request.Header.Set("Authorization", "Bearer secret")
	testbed.WantEqual(t, "what the runtime saw", ask(api, request).Body.String(), `/sh+-i/tty=true/stderr=false ""`)
}
