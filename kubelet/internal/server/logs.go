package server

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"slices"
	"time"

	"berth.io/berth/kubelet/internal/logs"
	"berth.io/berth/kubelet/internal/worker"
)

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
