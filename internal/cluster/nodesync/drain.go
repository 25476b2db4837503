package nodesync

import (
	"context"
	"slices"
	"strings"

	"berth.io/berth/api/v1alpha1"
)

// answerDrains begins or cancels the drains that the NodeStorage asks for. Doing
// either twice is harmless, and the ledger resumes a drain after a restart.
func (a *adapter) answerDrains(ctx context.Context, id string) error {
	seen := a.storage.Get(id)
	if seen == nil {
		return nil
	}
	var answers []v1alpha1.DrainStatus
	for _, request := range seen.Spec.Drains {
		answer := v1alpha1.DrainStatus{ID: request.ID}
		act := a.core.Drains.Start
		if request.Cancel && strings.HasPrefix(request.Disk, "drain-") {
			act = a.core.Jobs.Cancel
		} else if request.Cancel {
			act = a.core.Drains.Cancel
		}
		if i := slices.IndexFunc(seen.Status.Drains, func(given v1alpha1.DrainStatus) bool { return given.ID == request.ID }); i >= 0 {
			answer = seen.Status.Drains[i]
		} else if request.StorageUID != seen.UID {
			answer.Refusal = "storageUID is not this NodeStorage's UID"
		} else if err := act(ctx, request.Disk); err != nil {
			answer.Refusal = err.Error()
		}
		answers = append(answers, answer)
	}
	if slices.Equal(answers, seen.Status.Drains) || ctx.Err() != nil {
		return ctx.Err()
	}
	// The disks come first, so that whoever sees an answer also sees its effect.
	if err := a.publish(ctx, id); err != nil {
		return err
	}
	return a.report.write(ctx, func(object *v1alpha1.NodeStorage) { object.Status.Drains = answers })
}
