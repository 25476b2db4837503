// Package director carries out BackupPolicies and Backups, for a cluster or for one machine. It keeps
// each backup's record in its object, runs its hooks, and gives the nodes their orders. It touches no volume and no repository.
package director

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/base/logonce"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/backup"
)

const (
	// resync is how often Secrets are looked at again, and the clock, which may have jumped.
	resync = time.Minute
	retry  = 2 * time.Second
	// pausePerObject lets changes collect after a pass, so that a burst costs in proportion to its length.
	pausePerObject = 20 * time.Microsecond
)

// Plane is a control plane. What it returns is shared, and shows the Director's own writes.
type Plane interface {
	Policies() []*v1alpha1.BackupPolicy
	Backups() []*v1alpha1.Backup
	Claims() []*corev1.PersistentVolumeClaim
	// VolumeOf fails if a claim has no volume of berth's.
	VolumeOf(claim *corev1.PersistentVolumeClaim) (model.Volume, error)
	// Restores returns the volumes that are being made from backups.
	Restores() []model.Volume
	Nodes() []Node
	Pods(ctx context.Context, namespace string) ([]*corev1.Pod, error)
	Secret(ctx context.Context, ref corev1.SecretReference) (*corev1.Secret, error)

	Create(ctx context.Context, b *v1alpha1.Backup) (*v1alpha1.Backup, error)
	SetStatus(ctx context.Context, b *v1alpha1.Backup) (*v1alpha1.Backup, error)
	Delete(ctx context.Context, b *v1alpha1.Backup) error
	SetPolicyStatus(ctx context.Context, policy *v1alpha1.BackupPolicy) error
	// Order replaces a node's orders.
	Order(ctx context.Context, node string, orders []v1alpha1.BackupOrder) error
	// Exec fails unless the command exits with 0: with client-go's exec.ExitError if it has run, or with model.ErrInvalid if it never can.
	Exec(ctx context.Context, pod *corev1.Pod, container string, argv []string, output io.Writer) error
}

// Node is one that has an agent.
type Node struct {
	ID string
	// Silence says why its agent is not at work, if it is not.
	Silence string
	Key     []byte
	Orders  []v1alpha1.BackupOrder
	Reports []v1alpha1.BackupReport
}

func (n Node) report(id string) v1alpha1.BackupReport {
	if i := slices.IndexFunc(n.Reports, func(r v1alpha1.BackupReport) bool { return r.ID == id }); i >= 0 {
		return n.Reports[i]
	}
	return v1alpha1.BackupReport{}
}

// Director is one control plane's.
type Director struct {
	log   *slog.Logger
	woken chan struct{}
	// standings is what the metrics show.
	standings atomic.Pointer[Standings]

	// The rest is Run's own.
	plane   Plane
	hooks   map[types.UID]*hooks
	tasks   sync.WaitGroup
	checked map[types.UID]time.Time
	// postponed has the time at which each removal that has failed is tried again.
	postponed map[shelf]time.Time
}

// New returns a Director that does nothing until it is Run.
func New(log *slog.Logger) *Director {
	return &Director{log: log, woken: make(chan struct{}, 1), hooks: map[types.UID]*hooks{}, checked: map[types.UID]time.Time{}, postponed: map[shelf]time.Time{}}
}

// Wake follows each change of the Plane. It never blocks.
func (d *Director) Wake() { async.Wake(d.woken) }

// Run works until ctx ends, and then waits for the commands that follow a backup.
func (d *Director) Run(ctx context.Context, plane Plane) {
	d.plane = plane
	defer d.tasks.Wait()
	var troubles logonce.Filter
	for ctx.Err() == nil {
		p := d.newPass(time.Now())
		err := p.run(ctx)
		if err != nil {
			p.again(p.now.Add(retry))
		}
		if troubles.Fresh(err) && ctx.Err() == nil {
			d.log.Warn("cannot carry out the backups; will try again", "error", err)
		}
		_ = async.Sleep(ctx, time.Duration(len(p.backups)+len(p.claims))*pausePerObject) // The select sees ctx end.
		select {
		case <-d.woken:
		case <-time.After(time.Until(p.next)):
		case <-ctx.Done():
		}
	}
}

// pass is one look at everything.
type pass struct {
	*Director
	now, next time.Time
	policies  []*v1alpha1.BackupPolicy
	// backups is sorted by age, and follows the pass's own changes.
	backups []*v1alpha1.Backup
	claims  map[types.NamespacedName]*corev1.PersistentVolumeClaim
	nodes   map[string]Node
	orders  map[string][]v1alpha1.BackupOrder
	// busy has the repositories that have orders.
	busy   map[shelf]bool
	vaults map[string]func() (backup.Vault, error)
	pods   map[string][]*corev1.Pod
	// active has the Backups that are being taken, or whose hooks have not ended.
	active []*v1alpha1.Backup
	// used has the addresses that have had backups, each with none and with the namespace. That is true once it is indexed.
	used map[[2]string]bool
}

// shelf is a policy's repository for one namespace.
type shelf struct{ policy, namespace string }

func (d *Director) newPass(now time.Time) *pass {
	p := &pass{
		Director: d, now: now, next: now.Add(resync), policies: d.plane.Policies(), backups: slices.SortedFunc(slices.Values(d.plane.Backups()), backup.ByAge),
		claims: map[types.NamespacedName]*corev1.PersistentVolumeClaim{}, nodes: map[string]Node{}, orders: map[string][]v1alpha1.BackupOrder{},
		busy: map[shelf]bool{}, vaults: map[string]func() (backup.Vault, error){}, pods: map[string][]*corev1.Pod{}, used: map[[2]string]bool{},
	}
	for _, node := range d.plane.Nodes() {
		p.nodes[node.ID] = node
	}
	if len(p.policies) > 0 {
		for _, claim := range d.plane.Claims() {
			p.claims[types.NamespacedName{Namespace: claim.Namespace, Name: claim.Name}] = claim
		}
	}
	return p
}

func (p *pass) again(at time.Time) {
	if !at.IsZero() && at.Before(p.next) {
		p.next = at
	}
}

func (p *pass) run(ctx context.Context) (err error) {
	// Those that have ended come first, since they make room for others.
	for i, b := range p.backups {
		next, failed := p.follow(ctx, b)
		p.backups[i], err = cmp.Or(next, b), errors.Join(err, failed)
		p.note(p.backups[i])
	}
	for i, b := range p.backups {
		next, failed := p.begin(ctx, b)
		p.backups[i], err = cmp.Or(next, b), errors.Join(err, failed)
	}
	p.releaseHooks()
	err = errors.Join(err, p.schedule(ctx))
	// An order that is withdrawn is cancelled, so a node gets all of its own or no change.
	if failed := errors.Join(p.orderBackups(ctx), p.orderRestores(ctx)); failed != nil {
		return errors.Join(err, failed)
	}
	for _, policy := range p.policies {
		err = errors.Join(err, p.expire(ctx, policy))
	}
	for id, node := range p.nodes {
		if !equality.Semantic.DeepEqual(node.Orders, p.orders[id]) {
			err = errors.Join(err, p.plane.Order(ctx, id, p.orders[id]))
		}
	}
	return err
}

func (p *pass) policy(name string) *v1alpha1.BackupPolicy {
	if i := slices.IndexFunc(p.policies, func(policy *v1alpha1.BackupPolicy) bool { return policy.Name == name }); i >= 0 {
		return p.policies[i]
	}
	return nil
}

// refusal is a fault of the objects, which trying again does not mend.
type refusal struct{ error }

// vault reads a policy's Secret, once in a pass. It may fail with a refusal.
func (p *pass) vault(ctx context.Context, name string) (backup.Vault, error) {
	if p.vaults[name] == nil {
		p.vaults[name] = sync.OnceValues(func() (none backup.Vault, _ error) {
			policy := p.policy(name)
			if policy == nil {
				return none, refusal{fmt.Errorf("there is no BackupPolicy %q", name)}
			}
			err := error(backup.ValidatePolicy(policy).ToAggregate())
			if err == nil {
				var secret *corev1.Secret
				if secret, err = p.plane.Secret(ctx, policy.Spec.SecretRef); err == nil {
					none, err = backup.Open(policy.Spec.Repository, secret.Data)
				} else if !errors.Is(err, model.ErrNotFound) && !errors.Is(err, model.ErrInvalid) {
					return none, err
				}
			}
			if err != nil {
				return none, refusal{fmt.Errorf("BackupPolicy %q: %w", name, err)}
			}
			return none, nil
		})
	}
	return p.vaults[name]()
}

// give adds an order for a node, with the credentials that it was first given.
func (p *pass) give(ctx context.Context, id, policy string, order v1alpha1.BackupOrder) error {
	node := p.nodes[id]
	order.AgentKey, p.busy[shelf{policy, order.Namespace}] = node.Key, true
	if i := slices.IndexFunc(node.Orders, func(o v1alpha1.BackupOrder) bool { return o.ID == order.ID && bytes.Equal(o.AgentKey, node.Key) }); i >= 0 {
		order.Access, order.Refusal = node.Orders[i].Access, node.Orders[i].Refusal
	} else if vault, err := p.vault(ctx, policy); errors.As(err, new(refusal)) {
		order.Refusal = err.Error()
	} else if err != nil {
		return err
	} else if !backup.Covers(p.policy(policy), order.Namespace) {
		order.Refusal = fmt.Sprintf("BackupPolicy %q is not for namespace %q", policy, order.Namespace)
	} else if order.Access, err = vault.For(order.Namespace).Seal(node.Key, order.ID); err != nil {
		order.Refusal = err.Error()
	}
	p.orders[id] = append(p.orders[id], order)
	return nil
}

func (p *pass) orderRestores(ctx context.Context) (err error) {
	restores := p.plane.Restores()
	slices.SortFunc(restores, func(a, b model.Volume) int { return strings.Compare(a.Name, b.Name) })
	for _, v := range restores {
		if source, ok := backup.ParseSource(v.CopyOf); ok && p.nodes[v.Node].Key != nil {
			order := v1alpha1.BackupOrder{ID: backup.ID("restore", v.Name), Namespace: v.ClaimNamespace, Restore: v.Name, Claim: p.claimOf(v.ClaimNamespace, source)}
			err = errors.Join(err, p.give(ctx, v.Node, source.Policy, order))
		}
	}
	return err
}

// claimOf returns what the newest object for a backup says of one of its claims, or nil.
func (p *pass) claimOf(namespace string, source backup.Source) *v1alpha1.BackupClaim {
	for _, b := range slices.Backward(p.backups) {
		if b.Namespace == namespace && b.Status.ID == source.ID && b.Status.Policy == source.Policy && b.Status.Phase == v1alpha1.BackupSucceeded {
			if i := slices.Index(backup.Names(b.Status.Claims), source.Claim); i >= 0 {
				return &b.Status.Claims[i]
			}
		}
	}
	return nil
}
