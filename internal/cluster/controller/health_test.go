package controller

import (
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"berth.io/berth/internal/base/socket"
)

func TestTheProbeFailsWithoutTheSocketOrLongAfterTheLeadIsLost(t *testing.T) {
	var e election
	path := filepath.Join(t.TempDir(), "socket")
	probe := func(lastRenewal time.Duration, status int, text string) {
		t.Helper()
		e.renewed.Store(new(time.Now().Add(-lastRenewal)))
		reply := httptest.NewRecorder()
		health(&e, path, http.NotFoundHandler()).ServeHTTP(reply, httptest.NewRequest(http.MethodGet, "/healthz", nil))
		if reply.Code != status || !strings.Contains(reply.Body.String(), text) {
			t.Errorf("got %d %q, want %d and %q", reply.Code, reply.Body, status, text)
		}
	}
	probe(0, http.StatusServiceUnavailable, "nothing listens")
	listener, err := socket.Listen(path)
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	probe(renewDeadline+retryPeriod, http.StatusOK, "ok")
	probe(2*stuckAfter, http.StatusServiceUnavailable, "lost the lead")
}
