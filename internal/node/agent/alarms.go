package agent

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/usage"
	"berth.io/berth/internal/storage/report"
)

const (
	// alarmPeriod is how often risks are looked for.
	alarmPeriod = 2 * time.Second
	// stakesPeriod is how often a standing risk's claims and pods are looked up again.
	stakesPeriod = time.Minute
	// remindPeriod is how soon an alarm is repeated unchanged. Events expire after an hour.
	remindPeriod = 30 * time.Minute
	// holdersTimeout keeps a hung kubelet from holding an alarm back.
	holdersTimeout = 5 * time.Second
	namedStakes    = 8
)

// Alarm is a risk, with the claims and pods that it threatens.
type Alarm struct {
	model.Risk
	Stakes []usage.Stake
}

// String names the risk, and the first few of its claims and pods.
func (a Alarm) String() string {
	var names []string
	for _, s := range a.Stakes {
		switch {
		case s.Claim == "":
			names = append(names, fmt.Sprintf("pod %s/%s", s.Namespace, s.Pod))
		case s.Pod == "":
			names = append(names, fmt.Sprintf("claim %s/%s", s.Namespace, s.Claim))
		default:
			names = append(names, fmt.Sprintf("claim %s/%s of pod %s", s.Namespace, s.Claim, s.Pod))
		}
	}
	if len(names) == 0 {
		return a.Message
	}
	return a.Message + "; at risk: " + units.List(names, namedStakes)
}

type riskKey struct {
	cause model.Cause
	disk  model.DiskID
	pool  string
}

type raised struct {
	Alarm
	checked, told time.Time
}

// raiseAlarms tells of each risk when it arises, when it threatens others than
// before, and at every remindPeriod, until ctx ends.
func (a *Agent) raiseAlarms(ctx context.Context) {
	standing := map[riskKey]raised{}
	for async.Sleep(ctx, alarmPeriod) == nil {
		view, over := a.View(), maps.Clone(standing)
		for _, risk := range view.Risks() {
			key := riskKey{risk.Cause, risk.Disk, risk.Pool}
			delete(over, key)
			if last := standing[key]; time.Since(last.checked) >= stakesPeriod || !slices.Equal(last.Volumes, risk.Volumes) {
				standing[key] = a.raise(ctx, view, risk, last)
			}
		}
		for key, last := range over {
			delete(standing, key)
			a.config.Log.Info("no longer so: "+last.Message, "reason", last.Cause)
		}
	}
}

func (a *Agent) raise(ctx context.Context, view *report.View, risk model.Risk, last raised) raised {
	// The ledger alone, since measuring a volume would read the disk that is failing.
	facts := usage.Facts{Disks: view.Known()}
	for _, name := range risk.Volumes {
		if v, err := a.Volumes.Get(name); err == nil {
			facts.Volumes = append(facts.Volumes, v)
		}
	}
	asking, cancel := context.WithTimeout(ctx, holdersTimeout)
	defer cancel()
	if err := findHolders(asking, a.config, &facts); err != nil {
		a.config.Log.Debug("an alarm may lack some pods", "error", err)
	}
	now := raised{Alarm{risk, usage.Stakes(risk, facts.Join())}, time.Now(), last.told}
	if time.Since(last.told) < remindPeriod && slices.Equal(now.Stakes, last.Stakes) {
		return now
	}
	now.told = now.checked
	a.config.Log.Warn(now.String(), "reason", risk.Cause)
	if a.config.OnAlarm != nil {
		if err := a.config.OnAlarm(ctx, now.Alarm); err != nil {
			a.config.Log.Warn("cannot pass an alarm on", "error", err)
			now.told = time.Time{}
		}
	}
	return now
}
