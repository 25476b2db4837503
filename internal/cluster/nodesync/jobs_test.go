package nodesync

import (
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/nodecapacity"
)

func TestProgressIsReportedRarelyAndAChangeOfStateAtOnce(t *testing.T) {
	var report jobsReport
	var status v1alpha1.NodeStorageStatus
	now := time.Now()
	step := func(after time.Duration, state model.JobState, done, wantDone int64) {
		t.Helper()
		now = now.Add(after)
		report.update(&status, []model.Job{{ID: "j", State: state, DoneBytes: done, BytesPerSecond: 1}}, now)
		if got := status.Jobs[0]; got.State != string(state) || got.DoneBytes != wantDone {
			t.Errorf("got %+v, want it %s with %d bytes done", got, state, wantDone)
		}
	}
	step(0, model.JobQueued, 0, 0)
	step(time.Second, model.JobRunning, 1, 1)
	step(progressPeriod-time.Second, model.JobRunning, 2, 1)
	step(time.Second, model.JobRunning, 3, 3)

	nodecapacity.SetReady(&status, metav1.ConditionUnknown, "Silent", "it is silent")
	if got := status.Jobs[0]; got.State != v1alpha1.JobUnknown || got.Reason != "it is silent" || got.BytesPerSecond != 0 {
		t.Errorf("a silent node's job is %+v", got)
	}
	step(0, model.JobRunning, 4, 4)
	if report.update(&status, nil, now); status.Jobs != nil {
		t.Errorf("an idle node reports %+v", status.Jobs)
	}
}
