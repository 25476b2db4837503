package mover

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/cluster/inspect"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/moveplan"
	"berth.io/berth/internal/storage/volumes"
)

const (
	// A move that has ended is kept this long.
	successKept = time.Hour
	failureKept = 7 * 24 * time.Hour
	// copyingPeriod and cutoverPeriod are how often a move looks at what no cache tells it of: its claims and pods.
	copyingPeriod = 5 * time.Second
	cutoverPeriod = time.Second
)

// run is one look at one move.
type run struct {
	*Mover
	move *v1alpha1.VolumeMove
	// status is the move's, and saved what the server has of it.
	status *v1alpha1.VolumeMoveStatus
	saved  v1alpha1.VolumeMoveStatus
}

// reconcile takes a move as far as it can go now. It starts from the server's
// copy, since a cache may show a move that is still cutting over after it has failed.
func (m *Mover) reconcile(ctx context.Context, name string) error {
	if seen := m.moves.Get(name); seen == nil || seen.Status.Ended() {
		return m.retire(ctx, seen)
	}
	move, err := m.client.Moves.Find(ctx, name)
	if err != nil || move == nil || move.Status.Ended() {
		return err
	}
	if !slices.Contains(move.Finalizers, v1alpha1.MoveFinalizer) && move.DeletionTimestamp == nil {
		move.Finalizers = append(move.Finalizers, v1alpha1.MoveFinalizer)
		if move, err = m.client.Moves.Update(ctx, move); err != nil {
			return kube.IgnoreNotFound(err)
		}
	}
	r := &run{Mover: m, move: move, status: &move.Status, saved: *move.Status.DeepCopy()}
	switch {
	case r.status.Outcome != "":
	case move.Spec.Cancelled || move.DeletionTimestamp != nil:
		err = r.abort(ctx, "it was cancelled")
	case len(r.status.Volumes) == 0:
		err = r.plan(ctx)
	case move.Spec.Promote != nil:
		err = r.promote(ctx)
	default:
		err = r.advance(ctx)
	}
	if err == nil && r.status.Outcome == v1alpha1.MoveCommitted {
		err = r.finish(ctx)
	} else if err == nil && r.status.Outcome == v1alpha1.MoveAborted {
		err = r.undo(ctx)
	}
	if err != nil {
		return err
	}
	return r.save(ctx)
}

// retire lets a move that has ended be deleted, and deletes it in time.
func (m *Mover) retire(ctx context.Context, move *v1alpha1.VolumeMove) error {
	if move == nil {
		return nil
	}
	if slices.Contains(move.Finalizers, v1alpha1.MoveFinalizer) {
		move = move.DeepCopy()
		move.Finalizers = slices.DeleteFunc(move.Finalizers, func(name string) bool { return name == v1alpha1.MoveFinalizer })
		_, err := m.client.Moves.Update(ctx, move)
		return kube.IgnoreNotFound(err)
	}
	// Whoever keeps a manifest applied would have it made again.
	if move.GenerateName == "" || len(move.Status.Conditions) == 0 {
		return nil
	}
	kept := successKept
	if move.Status.Phase == v1alpha1.MoveFailed {
		kept = failureKept
	}
	if left := time.Until(move.Status.Conditions[0].LastTransitionTime.Add(kept)); left > 0 {
		m.moveWork.AddAfter(move.Name, left)
		return nil
	}
	return m.client.Moves.Delete(ctx, move)
}

// save stores the status, unless the object has changed since it was read.
func (r *run) save(ctx context.Context) error {
	if equality.Semantic.DeepEqual(*r.status, r.saved) {
		return nil
	}
	stored, err := r.client.Moves.UpdateStatus(ctx, r.move)
	if err == nil {
		r.move.ResourceVersion, r.saved = stored.ResourceVersion, *r.status.DeepCopy()
	}
	return err
}

func (r *run) again(after time.Duration) { r.moveWork.AddAfter(r.move.Name, after) }

func (r *run) plan(ctx context.Context) error {
	r.planning.Lock()
	defer r.planning.Unlock()
	cluster, err := inspect.ForMoves(ctx, r.client)
	if err != nil {
		return err
	}
	status, refusal := cluster.Plan(r.move)
	if refusal != nil {
		return r.abort(ctx, refusal.Error())
	}
	*r.status = status
	r.status.Message = "making room"
	defer failpoint.MovePlanned.Reach()
	return r.save(ctx)
}

// decide writes the outcome, which nothing can change afterwards.
func (r *run) decide(ctx context.Context, outcome v1alpha1.MoveOutcome, phase v1alpha1.MovePhase, message string) error {
	r.status.Outcome, r.status.Phase, r.status.Message, r.status.OutcomeTime = outcome, phase, message, new(metav1.NowMicro())
	if err := r.save(ctx); err != nil {
		return err
	}
	failpoint.MoveDecided.Reach()
	r.log.Info("a move is decided", "move", r.move.Name, "outcome", outcome, "message", message)
	return nil
}

func (r *run) abort(ctx context.Context, why string) error {
	return r.decide(ctx, v1alpha1.MoveAborted, v1alpha1.MoveUndoing, why)
}

// survey is what the nodes say of a move.
type survey struct {
	// failure is final, problem is tried again, and waiting is no fault.
	failure, problem, waiting string
	// held says what keeps a volume from being sealed.
	held string
	// caughtUp and received are true of every volume.
	caughtUp, received bool
}

// advance takes on a move that is not decided.
func (r *run) advance(ctx context.Context) error {
	r.again(copyingPeriod)
	lost, err := r.hold(ctx)
	if err != nil {
		return err
	}
	s := r.survey()
	if why := cmp.Or(lost, s.failure); why != "" {
		return r.abort(ctx, why)
	}
	if r.status.Phase == v1alpha1.MoveCopying {
		if r.status.Message = cmp.Or(s.problem, s.waiting, "copying"); !s.caughtUp || s.problem != "" {
			return nil
		}
		if err := r.beginCutover(ctx); err != nil || r.status.Phase != v1alpha1.MoveCuttingOver {
			return err
		}
	}
	return r.cutOver(ctx, s)
}

// hold marks the Volumes as the move's, and says if one can no longer move.
func (r *run) hold(ctx context.Context) (lost string, _ error) {
	for _, moving := range r.status.Volumes {
		v, err := r.client.Volumes.Find(ctx, moving.Name)
		switch {
		case err != nil:
			return "", err
		case v == nil || v.Spec.Erase || v.Spec.Forgotten || v.Spec.Epoch != moving.Epoch-1 || v.Spec.Node != r.status.SourceNode:
			return fmt.Sprintf("volume %s has been deleted, given up or moved", moving.Name), nil
		case v.Spec.Move != "" && v.Spec.Move != r.move.UID:
			return fmt.Sprintf("another move has volume %s", moving.Name), nil
		case v.Spec.Move == "":
			v.Spec.Move = r.move.UID
			if _, err := r.client.Volumes.Update(ctx, v); err != nil {
				return "", err
			}
		}
		if claim, err := r.claim(ctx, moving); err != nil {
			return "", err
		} else if moving.ClaimName != "" && (claim == nil || claim.DeletionTimestamp != nil) {
			return fmt.Sprintf("claim %s/%s has been deleted", moving.ClaimNamespace, moving.ClaimName), nil
		}
	}
	return "", nil
}

// survey also brings the move's progress up to date.
func (r *run) survey() survey {
	status := r.status
	s := survey{problem: cmp.Or(r.silence(status.SourceNode), r.silence(status.Node)), caughtUp: true, received: true}
	status.DoneBytes, status.TotalBytes, status.SentBytes = 0, 0, 0
	for i, moving := range status.Volumes {
		sent, got := r.report(status.SourceNode, moving.Transfer), r.report(status.Node, moving.Transfer)
		s.hear(status.Node, got)
		s.hear(status.SourceNode, sent)
		if sent.Old == nil && sent.Reason != "" {
			s.held = "node " + status.SourceNode + ": " + sent.Reason
		}
		complete := got.New != nil && got.New.Role == string(model.Received)
		sealed := sent.Stage == string(volumes.StageSent) && sent.Old != nil && sent.Old.Role == string(model.Sealed)
		if sealed && !complete {
			s.problem = cmp.Or(s.problem, "waiting for node "+status.Node+" to confirm the last changes")
		}
		s.caughtUp, s.received = s.caughtUp && got.Open && (sealed || sent.Stage == string(volumes.StageCaughtUp)), s.received && sealed && complete
		status.Volumes[i].Digest = sent.Digest
		status.DoneBytes, status.TotalBytes, status.SentBytes = status.DoneBytes+sent.DoneBytes, status.TotalBytes+sent.TotalBytes, status.SentBytes+sent.SentBytes
		if note := "the pause of volume " + moving.Name + " is longer, because " + sent.Slow; sent.Slow != "" && !slices.Contains(status.Notes, note) {
			status.Notes = append(status.Notes, note)
		}
	}
	if status.TotalBytes > 0 {
		status.Progress = fmt.Sprintf("%d%%", status.DoneBytes*100/status.TotalBytes)
	}
	if r.Storages.Get(status.SourceNode) == nil || r.Storages.Get(status.Node) == nil {
		s.failure = "one of its nodes has been forgotten"
	}
	return s
}

func (s *survey) hear(node string, report v1alpha1.TransferStatus) {
	switch reason := "node " + node + ": " + report.Reason; {
	case report.ID == "":
		s.waiting = cmp.Or(s.waiting, "waiting for the agent of node "+node)
	case report.Failed:
		s.failure = cmp.Or(s.failure, reason)
	case report.Retrying:
		s.problem = cmp.Or(s.problem, reason)
	case report.Reason != "":
		s.waiting = cmp.Or(s.waiting, reason)
	}
}

// end says how the move has ended, to its claims too.
func (r *run) end(ctx context.Context, failure string) error {
	phase, kind := v1alpha1.MoveSucceeded, corev1.EventTypeNormal
	condition := metav1.Condition{Type: v1alpha1.ConditionComplete, Status: metav1.ConditionTrue, Reason: "Moved", Message: "moved to node " + r.status.Node}
	if r.move.Spec.Promote != nil {
		condition.Reason, condition.Message = "Promoted", "promoted on node "+r.status.Node+": "+strings.Join(moveplan.Losses(*r.status, time.Now()), "; ")
	}
	if failure != "" {
		phase, kind = v1alpha1.MoveFailed, corev1.EventTypeWarning
		condition.Type, condition.Reason, condition.Message = v1alpha1.ConditionFailed, "MoveFailed", failure
	}
	r.status.Phase, r.status.Message = phase, condition.Message
	meta.SetStatusCondition(&r.status.Conditions, condition)
	if err := r.save(ctx); err != nil {
		return err
	}
	// A failure may name other tenants' pods, so a claim is told only where to look.
	message := condition.Message
	if failure != "" {
		message = "VolumeMove " + r.move.Name + " has failed, and says why"
	}
	for _, moving := range r.status.Volumes {
		if claim, _ := r.claim(ctx, moving); claim != nil { // Events are best effort.
			r.events.Event(claim, kind, condition.Reason, message)
		}
	}
	return nil
}
