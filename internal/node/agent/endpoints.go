package agent

import (
	"context"
	"fmt"
	"net/http"
	"path/filepath"

	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/model/usage"
	"berth.io/berth/internal/node/metrics"
)

// endpoints serves whoever reaches Config.Listen, so nothing in it writes.
func (a *Agent) endpoints() http.Handler {
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", metrics.Handler(metrics.Node{
		View:        a.View,
		FindHolders: func(ctx context.Context, facts *usage.Facts) error { return findHolders(ctx, a.config, facts) },
	}, a.config.Log))
	alive := func(w http.ResponseWriter, _ *http.Request) {
		a.View() // It hangs if the storage engine does.
		fmt.Fprintln(w, "ok")
	}
	mux.HandleFunc("GET /healthz", alive)
	mux.HandleFunc("GET /health", alive) // generic-device-plugin's
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, r *http.Request) {
		if path := filepath.Join(a.config.PluginDir, "kubelet.sock"); !socket.Live(r.Context(), path) {
			http.Error(w, "no kubelet listens at "+path, http.StatusServiceUnavailable)
			return
		}
		alive(w, r)
	})
	return mux
}
