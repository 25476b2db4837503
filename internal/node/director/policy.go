package director

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"

	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/backup"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/model/schedule"
)

// schedule makes a Backup for each claim that is due, and reports on the policies.
func (p *pass) schedule(ctx context.Context) (err error) {
	histories, standings := backup.Histories(p.backups), Standings{}
	keys := slices.SortedFunc(maps.Keys(p.claims), func(a, b types.NamespacedName) int { return cmp.Compare(a.String(), b.String()) })
	for _, policy := range p.policies {
		var selected int32
		for _, key := range keys {
			claim, series := p.claims[key], backup.Series{Policy: policy.Name, Namespace: key.Namespace, Claim: key.Name}
			if !schedule.Selects(policy.Spec.Claims, claim) {
				continue
			}
			if _, foreign := p.plane.VolumeOf(claim); foreign != nil {
				continue
			}
			selected++
			s := histories[series].Standing(policy, claim, p.now)
			if standings[series] = s; s.Next.IsZero() || s.Next.After(p.now) {
				p.again(s.Next)
				continue
			}
			b, failed := p.create(ctx, backup.Scheduled(key.Namespace, key.Name, policy.Name, p.now))
			if err = errors.Join(err, failed); b != nil {
				for series := range backup.Histories([]*v1alpha1.Backup{b}) {
					histories[series] = append(histories[series], b)
				}
			}
		}
		err = errors.Join(err, p.reportPolicy(ctx, policy, selected))
	}
	p.standings.Store(&standings)
	return err
}

// create makes a Backup and plans it, so that its pod's other claims need none of their own.
func (p *pass) create(ctx context.Context, b *v1alpha1.Backup) (*v1alpha1.Backup, error) {
	b, err := p.plane.Create(ctx, b)
	if errors.Is(err, model.ErrConflict) { // Another policy has this second's name.
		p.again(p.now.Add(retry))
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	planned, err := p.begin(ctx, b)
	p.backups = append(p.backups, cmp.Or(planned, b))
	p.Wake()
	return cmp.Or(planned, b), err
}

func (p *pass) reportPolicy(ctx context.Context, was *v1alpha1.BackupPolicy, selected int32) error {
	policy := was.DeepCopy()
	policy.Status.Claims = selected
	ready := meta.FindStatusCondition(was.Status.Conditions, v1alpha1.ConditionReady)
	if ready == nil || ready.ObservedGeneration != was.Generation || p.now.Sub(p.checked[was.UID]) >= resync || ready.Status != metav1.ConditionTrue {
		condition := metav1.Condition{Type: v1alpha1.ConditionReady, Status: metav1.ConditionTrue, Reason: "Valid", ObservedGeneration: was.Generation}
		if _, err := p.vault(ctx, was.Name); errors.As(err, new(refusal)) {
			condition.Status, condition.Reason, condition.Message = metav1.ConditionFalse, "Invalid", err.Error()
		} else if err != nil {
			return err
		}
		if p.checked[was.UID] = p.now; meta.SetStatusCondition(&policy.Status.Conditions, condition) && condition.Message != "" {
			p.log.Warn("a BackupPolicy cannot be carried out", "error", condition.Message)
		}
	}
	if equality.Semantic.DeepEqual(was.Status, policy.Status) {
		return nil
	}
	return p.plane.SetPolicyStatus(ctx, policy)
}

// expire marks the Backups that a policy no longer keeps, has a node remove them, and then deletes their objects.
func (p *pass) expire(ctx context.Context, policy *v1alpha1.BackupPolicy) (err error) {
	outdated, failed := backup.Outdated(policy, p.backups)
	for _, b := range failed {
		err = errors.Join(err, p.plane.Delete(ctx, b))
	}
	for _, was := range outdated {
		if !p.needed(was) {
			b := was.DeepCopy()
			b.Status.Phase, b.Status.Message = v1alpha1.BackupExpired, ""
			_, failure := p.save(ctx, was, b)
			err = errors.Join(err, failure)
			p.Wake()
		}
	}
	expired := map[string][]*v1alpha1.Backup{}
	for _, b := range p.backups {
		if b.Status.Phase == v1alpha1.BackupExpired && b.Status.Policy == policy.Name && b.Status.Repository == policy.Spec.Repository && !policy.Spec.Suspend {
			expired[b.Namespace] = append(expired[b.Namespace], b)
		}
	}
	for _, namespace := range slices.Sorted(maps.Keys(expired)) {
		err = errors.Join(err, p.remove(ctx, shelf{policy.Name, namespace}, expired[namespace]))
	}
	return err
}

// needed says whether a claim has yet to be restored from a backup, through any object.
func (p *pass) needed(b *v1alpha1.Backup) bool {
	for _, claim := range p.claims {
		if claim.Spec.VolumeName != "" || claim.Namespace != b.Namespace {
			continue
		}
		if source, _ := placement.DataSourceOf(claim); source != nil && source.Backup && slices.ContainsFunc(p.backups, func(named *v1alpha1.Backup) bool {
			return named.Namespace == b.Namespace && named.Name == source.Name && named.Status.ID == b.Status.ID
		}) {
			return true
		}
	}
	return false
}

// remove follows the order that removes a repository's expired backups, or gives one once nothing else uses that.
func (p *pass) remove(ctx context.Context, s shelf, expired []*v1alpha1.Backup) (err error) {
	prefix := backup.ID("forget", s.policy, s.namespace)[:8]
	for id, node := range p.nodes {
		i := slices.IndexFunc(node.Orders, func(o v1alpha1.BackupOrder) bool { return o.Forget != nil && o.ID[:8] == prefix })
		if i < 0 || node.Silence != "" || !slices.Equal(node.Orders[i].AgentKey, node.Key) {
			continue
		}
		order := node.Orders[i]
		report := node.report(order.ID)
		if report.Stage != v1alpha1.BackupStageDone && report.Stage != v1alpha1.BackupStageFailed {
			return p.give(ctx, id, s.policy, order)
		}
		for _, was := range expired {
			b := was.DeepCopy()
			switch b.Status.Message = "it cannot be removed: " + report.Reason; {
			case !slices.Contains(order.Forget, b.Status.ID):
			case report.Stage == v1alpha1.BackupStageDone:
				err = errors.Join(err, p.plane.Delete(ctx, was))
			default:
				p.postponed[s] = p.now.Add(backup.RetryPause)
				_, failure := p.save(ctx, was, b)
				err = errors.Join(err, failure)
			}
		}
		p.Wake()
		return err
	}
	node := p.readyNode(expired[0].Status.Node)
	if p.busy[s] || p.now.Before(p.postponed[s]) || node == "" {
		return nil
	}
	order := v1alpha1.BackupOrder{ID: prefix + backup.ID(p.now.String())[:8], Namespace: s.namespace}
	for _, b := range expired {
		order.Forget = append(order.Forget, b.Status.ID)
	}
	return p.give(ctx, node, s.policy, order)
}
