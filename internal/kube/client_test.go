package kube

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
)

func clientOf(t *testing.T, serve http.HandlerFunc) *Client {
	server := httptest.NewServer(serve)
	t.Cleanup(server.Close)
	client, err := New(&rest.Config{Host: server.URL})
	if err != nil {
		t.Fatal(err)
	}
	return client
}

func TestARejectedEventHoldsUpNoOtherAndARepeatIsCounted(t *testing.T) {
	calls := make(chan string, 10)
	client := clientOf(t, func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		if calls <- r.Method + " " + string(body); strings.Contains(string(body), "unwelcome") {
			// An admission webhook's denial has no reason.
			w.Header().Set("Content-Type", "application/json")
			w.WriteHeader(http.StatusBadRequest)
			_, _ = io.WriteString(w, `{"kind": "Status", "apiVersion": "v1", "status": "Failure", "message": "denied", "code": 400}`)
			return
		}
		w.Header().Set("Content-Type", r.Header.Get("Content-Type"))
		_, _ = w.Write(body)
	})
	events := client.Recorder(t.Context(), corev1.EventSource{Component: "test"})
	for _, message := range []string{"unwelcome", "next", "next"} {
		events.Event(&corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "n", Name: "p"}}, corev1.EventTypeWarning, "Test", message)
	}
	for _, want := range [][2]string{{"POST", "unwelcome"}, {"POST", "next"}, {"PATCH", `"count":2`}} {
		if got := <-calls; !strings.HasPrefix(got, want[0]) || !strings.Contains(got, want[1]) {
			t.Fatalf("got %q, want %q", got, want)
		}
	}
}

func TestAFenceAbortsTheWriteInFlightAndRefusesTheNext(t *testing.T) {
	errLost := errors.New("lost")
	allowed, lose := context.WithCancelCause(t.Context())
	calls := make(chan string, 10)
	client := clientOf(t, func(w http.ResponseWriter, r *http.Request) {
		if calls <- r.Method; r.Method == http.MethodPost {
			_, _ = io.ReadAll(r.Body)
			lose(errLost)
			<-r.Context().Done()
		}
		w.WriteHeader(http.StatusNotFound)
	})
	ctx := context.WithoutCancel(WithFence(t.Context(), func() context.Context { return allowed }))
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "n", Name: "p"}}
	if _, err := client.Pods.Create(ctx, pod); !errors.Is(err, context.Canceled) {
		t.Errorf("the write in flight ended with %v", err)
	}
	_, updated := client.Pods.UpdateStatus(ctx, pod)
	for _, err := range []error{updated, client.Pods.Delete(ctx, pod), client.Pods.Annotate(ctx, pod, "k", "v"), client.Evict(ctx, pod)} {
		if !errors.Is(err, errLost) {
			t.Errorf("a later write ended with %v", err)
		}
	}
	if _, err := client.Pods.In("n").Find(ctx, "p"); err != nil || len(calls) != 2 {
		t.Errorf("a read ended with %v, and the server had %d calls, want 2", err, len(calls))
	}
}
