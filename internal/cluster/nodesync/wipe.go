package nodesync

import (
	"context"
	"slices"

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
