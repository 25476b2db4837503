package probe_test

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	healthapi "google.golang.org/grpc/health/grpc_health_v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"berth.io/berth/kubelet/internal/probe"
)

var web = intstr.FromString("web")

// targetAt returns a container whose port named web is the listener, and which can reach nothing else.
func targetAt(listener net.Listener) probe.Target {
	address := listener.Addr().(*net.TCPAddr)
	return probe.Target{
		PodIP:     address.IP.String(),
		Container: &corev1.Container{Ports: []corev1.ContainerPort{{Name: "web", ContainerPort: int32(address.Port)}}},
		Dial: func(ctx context.Context, network, to string) (net.Conn, error) {
			if to != address.String() {
				return nil, fmt.Errorf("dialled %s", to)
			}
			return new(net.Dialer).DialContext(ctx, network, to)
		},
	}
}

func check(t *testing.T, target probe.Target, handler corev1.ProbeHandler, want string) {
	t.Helper()
	expect(t, probe.Check(t.Context(), target, &corev1.Probe{ProbeHandler: handler, TimeoutSeconds: 600}), want)
}

func expect(t *testing.T, err error, want string) {
	t.Helper()
	if (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
		t.Errorf("got %v, want %q", err, want)
	}
}

func site(w http.ResponseWriter, r *http.Request) {
	switch r.URL.Path {
	case "/ok":
	case "/redirect":
		http.Redirect(w, r, r.FormValue("to"), http.StatusFound)
	case "/loop":
		http.Redirect(w, r, "/loop", http.StatusFound)
	case "/hang":
		<-r.Context().Done()
	case "/headers":
		if r.Host != "shop" || r.Header.Get("X-Key") != "1" || !strings.HasPrefix(r.UserAgent(), "kube-probe/") {
			w.WriteHeader(http.StatusBadRequest)
		}
	default:
		w.WriteHeader(http.StatusInternalServerError)
	}
}

func TestHTTP(t *testing.T) {
	for scheme, start := range map[corev1.URIScheme]func(http.Handler) *httptest.Server{"HTTP": httptest.NewServer, "HTTPS": httptest.NewTLSServer} {
		server := start(http.HandlerFunc(site))
		t.Cleanup(server.Close)
		target := targetAt(server.Listener)
		get := func(path string, headers ...corev1.HTTPHeader) corev1.ProbeHandler {
			return corev1.ProbeHandler{HTTPGet: &corev1.HTTPGetAction{Scheme: scheme, Port: web, Path: path, HTTPHeaders: headers}}
		}
		for path, want := range map[string]string{
			"/ok": "", "ok": "", "/broken": "statuscode: 500", "/headers": "statuscode: 400", "/loop": "10 redirects",
			"/redirect?to=/broken": "statuscode: 500", "/redirect?to=http://elsewhere.invalid/": "terminated redirects",
		} {
			check(t, target, get(path), want)
		}
		check(t, target, get("/headers", corev1.HTTPHeader{Name: "host", Value: "shop"}, corev1.HTTPHeader{Name: "X-Key", Value: "1"}), "")
		expect(t, probe.Hook(t.Context(), target, &corev1.LifecycleHandler{HTTPGet: get("/broken").HTTPGet}), "")
		if scheme == "HTTP" {
			expect(t, probe.Check(t.Context(), target, &corev1.Probe{ProbeHandler: get("/hang")}), "/hang")
		}
	}
}

func TestGRPCAndTCP(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	server, statuses := grpc.NewServer(), health.NewServer()
	statuses.SetServingStatus("down", healthapi.HealthCheckResponse_NOT_SERVING)
	healthapi.RegisterHealthServer(server, statuses)
	go func() { _ = server.Serve(listener) }()
	defer server.Stop()
	target := targetAt(listener)
	for service, want := range map[string]string{"": "", "down": "NOT_SERVING", "other": "NotFound"} {
		check(t, target, corev1.ProbeHandler{GRPC: &corev1.GRPCAction{Port: target.Container.Ports[0].ContainerPort, Service: &service}}, want)
	}
	tcp := corev1.ProbeHandler{TCPSocket: &corev1.TCPSocketAction{Port: web}}
	check(t, target, tcp, "")
	check(t, target, corev1.ProbeHandler{TCPSocket: &corev1.TCPSocketAction{Port: intstr.FromInt32(1)}}, "dialled")
	check(t, target, corev1.ProbeHandler{TCPSocket: &corev1.TCPSocketAction{Port: intstr.FromString("wbe")}}, `port "wbe"`)
	target.PodIP = ""
	check(t, target, tcp, "no IP address")
}

func TestExecProbeExpandsLiteralVariablesAndAHookDoesNot(t *testing.T) {
	target := probe.Target{
		Container: &corev1.Container{Env: []corev1.EnvVar{{Name: "A", Value: "1"}, {Name: "B", ValueFrom: &corev1.EnvVarSource{}}}},
		Exec: func(_ context.Context, argv []string, timeout time.Duration) error {
			return fmt.Errorf("%q %s", argv, timeout)
		},
	}
	action := &corev1.ExecAction{Command: []string{"$(A)", "$(B)", "$(C)"}}
	check(t, target, corev1.ProbeHandler{Exec: action}, `["1" "" "$(C)"] 10m0s`)
	expect(t, probe.Hook(t.Context(), target, &corev1.LifecycleHandler{Exec: action}), `["$(A)" "$(B)" "$(C)"] 0s`)
}

func TestRedirectToAnotherHostPassesWithAWarning(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(site))
	defer server.Close()
	target := targetAt(server.Listener)
	target.Container.ReadinessProbe = &corev1.Probe{TimeoutSeconds: 600, ProbeHandler: corev1.ProbeHandler{
		HTTPGet: &corev1.HTTPGetAction{Port: web, Path: "/redirect?to=http://elsewhere.invalid/"},
	}}
	var warning string
	target.Warn = func(reason, message string) { warning = reason + ": " + message }
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	ready := false
	probe.Watch(ctx, target, time.Now(), probe.State{Started: true}, func(s probe.State) { ready = s.Ready; cancel() })
	if want := `ProbeWarning: Readiness probe warning: Probe terminated redirects, Response body: <a href="http://elsewhere.invalid/">`; !ready || !strings.HasPrefix(warning, want) {
		t.Errorf("ready is %t, with the warning %q", ready, warning)
	}
}
