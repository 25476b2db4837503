package controller

import (
	"fmt"
	"net/http"
	"time"

	"berth.io/berth/internal/base/socket"
)

// stuckAfter is how long after its last renewal a replica that has lost the lead may take to stop.
const stuckAfter = time.Minute

// health answers the liveness probe. A standby is alive, and so is a replica that
// cannot reach the API server, since a restart would help neither. One that has
// lost the lead and cannot finish stopping is not.
func health(e *election, csiSocket string) http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, r *http.Request) {
		switch {
		case e.overdue(stuckAfter):
			http.Error(w, "it has lost the lead, and has not stopped", http.StatusServiceUnavailable)
		case !socket.Live(r.Context(), csiSocket):
			http.Error(w, "nothing listens at "+csiSocket, http.StatusServiceUnavailable)
		default:
			fmt.Fprintln(w, "ok")
		}
	})
	return mux
}
