package cli

import (
	"context"
	"errors"
	"net/http"
	"strings"
	"testing"

	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/node/control"
	"berth.io/berth/internal/testbed"
)

// serveJobs plays the agent of a new root. It cancels only the first job.
func serveJobs(t *testing.T, jobs ...model.Job) (root string) {
	root, mux := t.TempDir(), http.NewServeMux()
	control.Jobs.Handle(mux, func(context.Context, control.Nothing) ([]model.Job, error) { return jobs, nil })
	control.CancelJob.Handle(mux, func(_ context.Context, id string) (control.Nothing, error) {
		if id != jobs[0].ID {
			return control.Nothing{}, control.BadInput(errors.New("it must go on"))
		}
		return control.Nothing{}, nil
	})
	listener, err := socket.Listen(control.AgentSocket(root))
	if err != nil {
		t.Fatal(err)
	}
	served := make(chan error)
	go func() { served <- socket.Serve(t.Context(), listener, mux) }()
	t.Cleanup(func() { testbed.Check(t, <-served) })
	return root
}

func TestJobsAreListedAndCancelledThroughTheAgent(t *testing.T) {
	idle, stopped := serveJobs(t), t.TempDir()
	busy := serveJobs(t,
		model.Job{ID: "restore-1", Kind: model.JobRestore, Subject: "claim a/b", State: model.JobRunning, DoneBytes: 1 << 30, TotalBytes: 4 << 30, BytesPerSecond: 100 << 20},
		model.Job{ID: "wipe-2", Kind: model.JobWipe, Subject: "disk d", State: model.JobRetrying, Reason: "it is busy"})
	for _, c := range []struct {
		root, line string
		status     int
		want       string
	}{
		{idle, "jobs", exitDone, "No jobs are running."},
		{idle, "jobs -o json", exitDone, `{ "items": [] }`},
		{busy, "jobs", exitDone, "restore-1 Restore claim a/b Running 25% of 4Gi 100Mi/s 31s - wipe-2 Wipe disk d Retrying - - - it is busy"},
		{busy, "jobs -o json", exitDone, `"doneBytes": 1073741824`},
		{busy, "jobs cancel restore-1", exitDone, "job restore-1 cancelled"},
		{busy, "jobs cancel wipe-2", exitBadInput, "it must go on"},
		{busy, "jobs cancel", exitBadInput, "accepts 1 arg"},
		{stopped, "jobs", exitFailed, "no berth is running"},
		{stopped, "jobs cancel restore-1", exitFailed, "no berth is running"},
	} {
		var out strings.Builder
		status := Main(append([]string{"berth", "--root", c.root}, strings.Fields(c.line)...), nil, &out, &out)
		if got := strings.Join(strings.Fields(out.String()), " "); status != c.status || !strings.Contains(got, c.want) {
			t.Errorf("berth %s ended with %d and %q, want %d and %q", c.line, status, got, c.status, c.want)
		}
	}
}
