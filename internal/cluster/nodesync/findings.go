package nodesync

import (
	"context"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/async"
)

const (
	// recheckDelay is how long a finding must last to be reported, since a change that is under way shows as one.
	recheckDelay = time.Second
	// mostFindings keeps a NodeStorage small.
	mostFindings = 50
)

// watchFindings reports what berth check finds on the node: at every heartbeat,
// and after each change for as long as it finds anything.
func (a *adapter) watchFindings(ctx context.Context) {
	var last sets.Set[string]
	for async.Sleep(ctx, recheckDelay) == nil {
		changed := a.core.Changed()
		found, err := a.core.View().Check(ctx)
		if err != nil {
			continue
		}
		var lasting []v1alpha1.Finding
		subjects := sets.New[string]()
		for _, f := range found {
			if subjects.Insert(f.Subject); last.Has(f.Subject) {
				lasting = append(lasting, v1alpha1.Finding(f))
			}
		}
		a.setFindings(lasting[:min(len(lasting), mostFindings)])
		if last = subjects; len(lasting) < len(found) {
			continue
		}
		if len(found) == 0 {
			changed = nil
		}
		select {
		case <-changed:
		case <-time.After(a.Silence / beatsPerSilence):
		case <-ctx.Done():
		}
	}
}

func (a *adapter) setFindings(findings []v1alpha1.Finding) {
	a.publishing.Lock()
	defer a.publishing.Unlock()
	if !slices.Equal(a.findings, findings) {
		a.findings = findings
		a.statusWork.Add(a.Agent.NodeID)
	}
}
