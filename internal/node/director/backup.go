package director

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model/backup"
	"berth.io/berth/internal/model/schedule"
)

// perNode is how many backups a node takes at once. Each needs room for a snapshot, and restic uses every core.
const perNode = 2

// orderID names a Backup's order, and for a new backup that too.
func orderID(b *v1alpha1.Backup) string { return backup.ID(string(b.UID)) }

// save stores a changed copy of a Backup. It returns nil if that is the same, or cannot be stored.
func (p *pass) save(ctx context.Context, was, next *v1alpha1.Backup) (*v1alpha1.Backup, error) {
	if equality.Semantic.DeepEqual(was.Status, next.Status) {
		return nil, nil
	}
	stored, err := p.plane.SetStatus(ctx, next)
	if err != nil {
		return nil, err
	}
	if log := p.log.With("backup", next.Namespace+"/"+next.Name); next.Status.Phase == v1alpha1.BackupFailed && !was.Status.Ended() {
		log.Error("a backup has failed", "error", next.Status.Message)
	} else if next.Status.Phase == v1alpha1.BackupSucceeded && !was.Status.Ended() && next.Spec.ID == "" {
		log.Info("took a backup", "id", next.Status.ID)
	}
	return stored, nil
}

// end makes a Backup succeed, or fail for a cause.
func end(b *v1alpha1.Backup, cause string) {
	condition := metav1.Condition{Type: v1alpha1.ConditionComplete, Status: metav1.ConditionTrue, Reason: "Stored", Message: cause}
	if b.Status.Phase, b.Status.Message, b.Status.AgentKey = v1alpha1.BackupSucceeded, cause, nil; cause != "" {
		b.Status.Phase, condition.Type, condition.Reason = v1alpha1.BackupFailed, v1alpha1.ConditionFailed, "Failed"
	}
	meta.SetStatusCondition(&b.Status.Conditions, condition)
}

// begin plans a Backup that is new or waits, and starts it if it can.
func (p *pass) begin(ctx context.Context, was *v1alpha1.Backup) (*v1alpha1.Backup, error) {
	if was.Status.Phase != "" && was.Status.Phase != v1alpha1.BackupPending {
		return nil, nil
	}
	if was.Spec.ID == "" && was.Status.Message != "" && p.obstacle(was) == was.Status.Message {
		return nil, nil
	}
	b := was.DeepCopy()
	b.Status.Phase, b.Status.Message = v1alpha1.BackupPending, ""
	plan := p.planTake
	if b.Spec.ID != "" {
		plan = p.planFind
	}
	commands, err := plan(ctx, b)
	switch {
	case errors.As(err, new(refusal)):
		end(b, err.Error())
	case err != nil:
		return nil, err
	case b.Status.Message == "":
		b.Status.Phase, b.Status.AgentKey, b.Status.HooksDue = v1alpha1.BackupRunning, p.nodes[b.Status.Node].Key, len(commands) > 0
	}
	stored, err := p.save(ctx, was, b)
	if stored != nil {
		if p.note(stored); stored.Status.HooksDue {
			p.hooks[b.UID] = &hooks{commands: commands}
		}
	}
	return stored, err
}

func (p *pass) choose(ctx context.Context, b *v1alpha1.Backup, subject string, fits func(*v1alpha1.BackupPolicy) bool) (*v1alpha1.BackupPolicy, error) {
	policy, err := backup.Choose(p.policies, b.Spec.Policy, subject, fits)
	if err != nil {
		return nil, refusal{err}
	}
	b.Status.Policy, b.Status.Repository = policy.Name, policy.Spec.Repository
	_, err = p.vault(ctx, policy.Name)
	return policy, err
}

// planFind chooses a node to look for a backup.
func (p *pass) planFind(ctx context.Context, b *v1alpha1.Backup) ([]backup.Command, error) {
	if _, err := p.choose(ctx, b, fmt.Sprintf("namespace %q", b.Namespace), func(policy *v1alpha1.BackupPolicy) bool { return backup.Covers(policy, b.Namespace) }); err != nil {
		return nil, err
	}
	if b.Status.ID, b.Status.Node = b.Spec.ID, p.readyNode(""); b.Status.Node == "" {
		b.Status.Message = "waiting for a node whose agent is at work"
	}
	return nil, nil
}

// readyNode returns a node that can take an order, the preferred one if it can, or else "".
func (p *pass) readyNode(preferred string) string {
	for _, id := range append([]string{preferred}, slices.Sorted(maps.Keys(p.nodes))...) {
		if node := p.nodes[id]; node.Silence == "" && node.Key != nil {
			return id
		}
	}
	return ""
}

// planTake fills in a new backup's claims and node, and a Message if it must wait. It returns its hooks.
func (p *pass) planTake(ctx context.Context, b *v1alpha1.Backup) ([]backup.Command, error) {
	claimOf := func(name string) *corev1.PersistentVolumeClaim {
		return p.claims[types.NamespacedName{Namespace: b.Namespace, Name: name}]
	}
	claim, subject := claimOf(b.Spec.ClaimName), fmt.Sprintf("claim %q", b.Spec.ClaimName)
	if claim == nil && len(p.policies) > 0 {
		return nil, refusal{fmt.Errorf("namespace %q has no %s", b.Namespace, subject)}
	} else if claim != nil && claim.Spec.VolumeName == "" {
		return nil, refusal{fmt.Errorf("%s has no volume yet", subject)}
	}
	policy, err := p.choose(ctx, b, subject, func(policy *v1alpha1.BackupPolicy) bool { return schedule.Selects(policy.Spec.Claims, claim) })
	if err != nil {
		return nil, err
	}
	volume, err := p.plane.VolumeOf(claim)
	if err != nil {
		return nil, refusal{fmt.Errorf("%s: %w", subject, err)}
	}
	pods, err := p.podsIn(ctx, b.Namespace)
	if err != nil {
		return nil, err
	}
	b.Status.ID, b.Status.Node, b.Status.Claims = orderID(b), volume.Node, nil
	volumes := map[string]string{claim.Name: volume.Name}
	names := backup.Together(claim.Name, pods, func(name string) bool {
		other := claimOf(name)
		if other == nil {
			return false
		}
		// One that is being deleted is its pod's for as long as that runs.
		inUse := *other
		inUse.DeletionTimestamp = nil
		v, err := p.plane.VolumeOf(other)
		volumes[name] = v.Name
		return err == nil && schedule.Selects(policy.Spec.Claims, &inUse) && (v.Node == volume.Node || v.Node == "")
	})
	for _, name := range names {
		b.Status.Claims = append(b.Status.Claims, backup.Describe(claimOf(name), volumes[name]))
	}
	if node := p.nodes[volume.Node]; node.Silence != "" || node.Key == nil {
		return nil, refusal{fmt.Errorf("node %s: %s", volume.Node, cmp.Or(node.Silence, "its agent has not reported, or is too old to take backups"))}
	}
	b.Status.Message = p.obstacle(b)
	return backup.Commands(policy.Spec.Hooks, pods, names), nil
}

func (p *pass) podsIn(ctx context.Context, namespace string) (_ []*corev1.Pod, err error) {
	if _, known := p.pods[namespace]; !known {
		pods, err := p.plane.Pods(ctx, namespace)
		if err != nil {
			return nil, err
		}
		p.pods[namespace] = pods
	}
	return p.pods[namespace], nil
}

// obstacle says what a planned backup waits for, if anything.
func (p *pass) obstacle(b *v1alpha1.Backup) string {
	onNode := 0
	for _, other := range p.active {
		stage := p.nodes[other.Status.Node].report(orderID(other)).Stage
		switch shared := func(name string) bool { return slices.Contains(backup.Names(b.Status.Claims), name) }; {
		case other.Namespace == b.Namespace && slices.ContainsFunc(backup.Names(other.Status.Claims), shared):
			return "waiting for backup " + other.Name
		// Two that make one repository at once would ruin it.
		case other.Status.Repository == b.Status.Repository && (stage == "" || stage == v1alpha1.BackupStagePreparing) && !p.indexed(other) && !p.indexed(b):
			return "waiting for the repository to be made"
		case other.Status.Node == b.Status.Node:
			onNode++
		}
	}
	if onNode >= perNode {
		return "waiting for other backups on its node"
	}
	return ""
}

// note lets the rest of the pass allow for a Backup.
func (p *pass) note(b *v1alpha1.Backup) {
	if b.Spec.ID == "" && b.Status.Phase == v1alpha1.BackupRunning || b.Status.HooksDue {
		p.active = append(p.active, b)
	}
	if b.Status.Phase == v1alpha1.BackupSucceeded {
		p.used[[2]string{b.Status.Repository}] = true
		p.used[[2]string{b.Status.Repository, b.Namespace}] = p.indexed(b) || b.Spec.ID == ""
	}
}

// indexed says whether a Backup's repository is known to be in the index. One in which a backup was only found may not be, which the next backup mends.
func (p *pass) indexed(b *v1alpha1.Backup) bool {
	return p.used[[2]string{b.Status.Repository, b.Namespace}]
}

// known says whether a Backup's repository, and the index, must not be made afresh.
func (p *pass) known(b *v1alpha1.Backup) (repository, index bool) {
	if indexed, exists := p.used[[2]string{b.Status.Repository, b.Namespace}]; exists {
		return true, indexed
	}
	return false, p.used[[2]string{b.Status.Repository}]
}

// follow records what a Backup's node and hooks have done.
func (p *pass) follow(ctx context.Context, was *v1alpha1.Backup) (*v1alpha1.Backup, error) {
	if was.Status.Phase != v1alpha1.BackupRunning && !was.Status.HooksDue {
		return nil, nil
	}
	b, node := was.DeepCopy(), p.nodes[was.Status.Node]
	report := node.report(orderID(b))
	cause := ""
	switch {
	case report.Stage == v1alpha1.BackupStageFailed:
		cause = report.Reason
	case report.Stage == v1alpha1.BackupStageDone:
	case node.Silence != "":
		cause = fmt.Sprintf("node %s: %s", b.Status.Node, node.Silence)
	case !bytes.Equal(node.Key, b.Status.AgentKey):
		cause = fmt.Sprintf("the agent of node %s was stopped before it had finished", b.Status.Node)
	}
	if b.Status.HooksDue {
		failure, err := p.followHooks(ctx, b, report.Stage, cause != "" || b.Status.Ended())
		if err != nil {
			return nil, err
		}
		if b.Status.Ended() && failure != "" && !strings.Contains(b.Status.Message, failure) {
			end(b, b.Status.Message+"; "+failure)
		}
		cause = cmp.Or(failure, cause)
	}
	switch {
	case b.Status.Ended():
	case cause != "":
		end(b, cause)
	case report.Stage == v1alpha1.BackupStageDone && report.Time != nil && !b.Status.HooksDue:
		b.Status.Time, b.Status.Claims = report.Time, report.Claims
		end(b, "")
	}
	return p.save(ctx, was, b)
}

func (p *pass) orderBackups(ctx context.Context) (err error) {
	for _, b := range p.backups {
		if b.Status.Phase != v1alpha1.BackupRunning {
			continue
		}
		order := v1alpha1.BackupOrder{ID: orderID(b), Namespace: b.Namespace, Find: b.Spec.ID}
		if b.Spec.ID == "" {
			order.Take = &v1alpha1.BackupTake{Name: b.Name, Policy: b.Status.Policy, Claims: b.Status.Claims, HoldSeconds: p.hooks[b.UID].holdSeconds()}
			order.Take.Exists, order.Take.IndexExists = p.known(b)
			if policy := p.policy(b.Status.Policy); policy != nil {
				order.Take.SnapshotPool = policy.Spec.SnapshotPool
			}
		}
		// One whose failure could not be recorded is not begun again by the next agent.
		if bytes.Equal(b.Status.AgentKey, p.nodes[b.Status.Node].Key) && !p.hooks[b.UID].spoilt(b) {
			err = errors.Join(err, p.give(ctx, b.Status.Node, b.Status.Policy, order))
		}
	}
	return err
}
