package controller

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"sync"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/cluster/inspect"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/backup"
	"berth.io/berth/internal/model/nodecapacity"
	"berth.io/berth/internal/node/director"
)

// restoreKey is the index key of the Volumes that are being made from backups. No node's ID has a slash.
const restoreKey = "restore/"

func restoring(v *v1alpha1.Volume) bool {
	if v == nil {
		return false
	}
	_, isBackup := backup.ParseSource(v.Spec.Source)
	return isBackup && !v.Spec.Published && !v.Spec.Erase && nodecapacity.Holds(v) && v.Status.Phase != v1alpha1.VolumeReady
}

// backupPlane is director.Plane over the controller's caches.
type backupPlane struct {
	c        *controller
	policies *kube.Cache[*v1alpha1.BackupPolicy]
	backups  *kube.Cache[*v1alpha1.Backup]
}

// directBackups carries out the cluster's BackupPolicies, Backups and restores until ctx ends.
func (c *controller) directBackups(ctx context.Context) {
	var tasks sync.WaitGroup
	defer tasks.Wait()
	p := backupPlane{
		c:        c,
		policies: c.Client.BackupPolicies.Cache(kube.CacheOptions[*v1alpha1.BackupPolicy]{OnChange: func(_, _ *v1alpha1.BackupPolicy) { c.director.Wake() }}),
		backups: c.Client.Backups.Cache(kube.CacheOptions[*v1alpha1.Backup]{OnChange: func(old, current *v1alpha1.Backup) {
			c.director.Wake()
			b := kube.Either(old, current)
			for _, claim := range c.claims.Indexed(b.Namespace + "/" + b.Name) {
				c.restoreWork.Add(kube.Key(claim))
			}
		}}),
	}
	_ = kube.Follow(ctx, &tasks, p.policies, p.backups) // If ctx has ended, the queue only shuts down.
	tasks.Go(func() {
		c.restoreWork.Work(ctx, c.Log, workers, (&restorer{controller: c, backups: p.backups}).restore)
	})
	c.director.Run(ctx, p)
}

// backupsChanged follows each change of the cache of NodeStorages.
func (c *controller) backupsChanged(old, current *v1alpha1.NodeStorage) {
	if !equality.Semantic.DeepEqual(nodeFor(old), nodeFor(current)) {
		c.director.Wake()
	}
}

func nodeFor(s *v1alpha1.NodeStorage) director.Node {
	if s == nil {
		return director.Node{}
	}
	return director.Node{ID: s.Name, Silence: nodecapacity.Silence(s), Key: s.Status.AgentKey, Orders: s.Spec.Backups, Reports: s.Status.Backups}
}

func (p backupPlane) Policies() []*v1alpha1.BackupPolicy      { return p.policies.List() }
func (p backupPlane) Backups() []*v1alpha1.Backup             { return p.backups.List() }
func (p backupPlane) Claims() []*corev1.PersistentVolumeClaim { return p.c.claims.List() }

func (p backupPlane) VolumeOf(claim *corev1.PersistentVolumeClaim) (model.Volume, error) {
	if pv := p.c.persistent.Get(claim.Spec.VolumeName); pv != nil && pv.Spec.ClaimRef != nil && pv.Spec.ClaimRef.UID == claim.UID && inspect.Handle(pv) != "" {
		if v := p.c.volumes.Get(inspect.Handle(pv)); v != nil {
			return model.VolumeOf(v), nil
		}
		return model.Volume{Name: inspect.Handle(pv)}, nil // Its backups must fail.
	}
	return model.Volume{}, errors.New("it is not bound to a volume of berth's")
}

func (p backupPlane) Restores() (restores []model.Volume) {
	for _, v := range p.c.volumes.Indexed(restoreKey) {
		restores = append(restores, model.VolumeOf(v))
	}
	return restores
}

func (p backupPlane) Nodes() (nodes []director.Node) {
	for _, s := range p.c.storages.List() {
		nodes = append(nodes, nodeFor(s))
	}
	return nodes
}

func (p backupPlane) Pods(ctx context.Context, namespace string) ([]*corev1.Pod, error) {
	return p.c.Client.Pods.In(namespace).List(ctx)
}

func (p backupPlane) Secret(ctx context.Context, ref corev1.SecretReference) (*corev1.Secret, error) {
	secret, err := p.c.Client.Secrets.In(ref.Namespace).Get(ctx, ref.Name)
	switch {
	case apierrors.IsNotFound(err):
		err = fmt.Errorf("its Secret %s/%s is %w", ref.Namespace, ref.Name, model.ErrNotFound)
	case apierrors.IsForbidden(err):
		err = fmt.Errorf("%w secretRef: the controller may not read %s/%s; put it in namespace %s, and its name in the chart's backups.secrets",
			model.ErrInvalid, ref.Namespace, ref.Name, p.c.Namespace)
	}
	return secret, err
}

// seen returns once a cache has followed a write, of which was is the object before.
func seen[T kube.Object](ctx context.Context, cache *kube.Cache[T], was T, err error) error {
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, writeTimeout)
	defer cancel()
	var gone T
	_, err = cache.Await(ctx, kube.Key(was), func(now T) bool { return now == gone || now.GetResourceVersion() != was.GetResourceVersion() })
	return err
}

func (p backupPlane) Create(ctx context.Context, b *v1alpha1.Backup) (*v1alpha1.Backup, error) {
	b, err := p.c.Client.Backups.Create(ctx, b)
	if apierrors.IsAlreadyExists(err) {
		return nil, model.ErrConflict
	} else if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, writeTimeout)
	defer cancel()
	_, err = p.backups.Await(ctx, kube.Key(b), func(now *v1alpha1.Backup) bool { return now != nil })
	return b, err
}

func (p backupPlane) SetStatus(ctx context.Context, b *v1alpha1.Backup) (*v1alpha1.Backup, error) {
	stored, err := p.c.Client.Backups.UpdateStatus(ctx, b)
	if err == nil && b.Status.Phase == v1alpha1.BackupFailed && !b.Status.HooksDue {
		if claim := p.c.claims.Get(b.Namespace + "/" + b.Spec.ClaimName); claim != nil {
			p.c.events.Eventf(claim, corev1.EventTypeWarning, "BackupFailed", "backup %s: %s", b.Name, b.Status.Message)
		}
	}
	return stored, seen(ctx, p.backups, b, err)
}

func (p backupPlane) Delete(ctx context.Context, b *v1alpha1.Backup) error {
	return seen(ctx, p.backups, b, p.c.Client.Backups.Delete(ctx, b))
}

func (p backupPlane) SetPolicyStatus(ctx context.Context, policy *v1alpha1.BackupPolicy) error {
	_, err := p.c.Client.BackupPolicies.UpdateStatus(ctx, policy)
	return seen(ctx, p.policies, policy, err)
}

func (p backupPlane) Order(ctx context.Context, node string, orders []v1alpha1.BackupOrder) error {
	storage := p.c.storages.Get(node)
	if storage == nil {
		return nil
	}
	if err := p.c.Client.NodeStorages.Patch(ctx, storage, map[string]any{"spec": map[string]any{"backups": orders}}); err != nil {
		return kube.IgnoreNotFound(err)
	}
	ctx, cancel := context.WithTimeout(ctx, writeTimeout)
	defer cancel()
	_, err := p.c.storages.Await(ctx, node, func(now *v1alpha1.NodeStorage) bool {
		return now == nil || equality.Semantic.DeepEqual(now.Spec.Backups, orders)
	})
	return err
}

func (p backupPlane) Exec(ctx context.Context, pod *corev1.Pod, container string, argv []string, output io.Writer) error {
	err := p.c.Client.Exec(ctx, pod, container, argv, output)
	if err != nil && strings.Contains(err.Error(), `cannot create resource "pods/exec"`) {
		return fmt.Errorf("%w hook: the controller may not run commands in pods; set the chart's backups.hooks", model.ErrInvalid)
	}
	return err
}
