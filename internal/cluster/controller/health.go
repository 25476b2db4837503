package controller

import (
	"fmt"
	"net/http"
	"time"

	"berth.io/berth/internal/base/socket"
)

// stuckAfter is several times the longest pause between two tries for the Lease.
const stuckAfter = time.Minute

// health answers the liveness probe. A standby is alive, and so is a replica that
// cannot reach the API server, since a restart would help neither. One that has
// lost the lead and cannot finish stopping is not.
func health(e *election, csiSocket string) http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, r *http.Request) {
		switch idle := time.Since(*e.tried.Load()); {
		case idle > stuckAfter:
			http.Error(w, fmt.Sprintf("it has neither renewed the lead nor stood for it in %v", idle.Round(time.Second)), http.StatusServiceUnavailable)
		case !socket.Live(r.Context(), csiSocket):
			http.Error(w, "nothing listens at "+csiSocket, http.StatusServiceUnavailable)
		default:
			fmt.Fprintln(w, "ok")
		}
	})
	return mux
}
