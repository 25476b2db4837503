package nodesync

import (
	"context"
	"slices"
	"strings"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/kube"
)

// startWipes begins the wipes that the NodeStorage asks for. Each is recorded as
// begun before it is, so no request can erase a disk twice. The ledger resumes
// one that a restart interrupts.
func (a *adapter) startWipes(ctx context.Context, id string) error {
	seen := a.storage.Get(id)
	if seen == nil || len(seen.Spec.Wipes)+len(seen.Status.Wipes) == 0 {
		return nil
	}
	a.report.observe(seen)
	var begun []v1alpha1.WipeRequest
	err := a.report.write(ctx, func(object *v1alpha1.NodeStorage) {
		var answers []v1alpha1.WipeStatus
		begun = nil
		for _, request := range object.Spec.Wipes {
			answer := v1alpha1.WipeStatus{ID: request.ID, State: v1alpha1.WipeStarted}
			if i := answerTo(request, object); i >= 0 {
				if answer = object.Status.Wipes[i]; answer.State == v1alpha1.WipeStarted && !a.wipesBegun[request.ID] {
					answer.State, answer.Message = v1alpha1.WipeFailed, "the agent was interrupted; if the disk is Wiping, the wipe goes on"
				}
			} else if request.StorageUID != object.UID {
				answer.State, answer.Message = v1alpha1.WipeFailed, "storageUID is not this NodeStorage's UID"
			} else {
				begun = append(begun, request)
			}
			answers = append(answers, answer)
		}
		object.Status.Wipes = answers
	})
	if err != nil {
		return err
	}
	for _, request := range begun {
		a.wipesBegun[request.ID] = true
		a.tasks.Go(func() { a.wipe(ctx, request) })
	}
	return nil
}

func (a *adapter) wipe(ctx context.Context, request v1alpha1.WipeRequest) {
	answer := v1alpha1.WipeStatus{ID: request.ID, State: v1alpha1.WipeDone}
	if err := a.core.Disks.Wipes.Request(ctx, request.Disk, func(_, _ int64) {}); err != nil {
		answer.State, answer.Message = v1alpha1.WipeFailed, err.Error()
	}
	_ = kube.Persist(ctx, a.log, func() error { // Only ctx makes it fail.
		return a.report.write(ctx, func(object *v1alpha1.NodeStorage) {
			if i := answerTo(request, object); i >= 0 {
				object.Status.Wipes[i] = answer
			}
		})
	})
}

func answerTo(request v1alpha1.WipeRequest, object *v1alpha1.NodeStorage) int {
	return slices.IndexFunc(object.Status.Wipes, func(answer v1alpha1.WipeStatus) bool { return answer.ID == request.ID })
}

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
