package standalone

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/remotecommand"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/host/kubeletdir"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/backup"
	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/node/control"
	"berth.io/berth/internal/node/director"
	"berth.io/berth/internal/standalone/store"
)

// backupPlane is director.Plane over the store and the one agent.
type backupPlane struct {
	n      *Node
	orders []v1alpha1.BackupOrder
	since  time.Time
}

// reportPatience is how long after its start a node keeps backups waiting for the statuses of its pods.
const reportPatience = 5 * time.Minute

// directBackups carries out the stored BackupPolicies and Backups until ctx ends.
func (n *Node) directBackups(ctx context.Context) {
	defer async.Start(ctx, func(ctx context.Context) {
		for ctx.Err() == nil {
			_, outdated := n.store.Watch()
			changed := n.agent.Changed()
			n.director.Wake()
			select {
			case <-outdated:
			case <-changed:
			case <-ctx.Done():
			}
		}
	})()
	n.director.Run(ctx, &backupPlane{n: n, since: time.Now()})
}

func (p *backupPlane) Policies() []*v1alpha1.BackupPolicy {
	policies := store.List[*v1alpha1.BackupPolicy](p.n.store.Snapshot())
	for i, policy := range policies {
		// berth run leaves the stored pods dormant, and the Secrets and schedules with them.
		if p.n.config.Transient {
			policies[i] = policy.DeepCopy()
			policies[i].Spec.Suspend = true
		}
	}
	return policies
}

func (p *backupPlane) Backups() []*v1alpha1.Backup {
	return store.List[*v1alpha1.Backup](p.n.store.Snapshot())
}

func (p *backupPlane) Claims() []*corev1.PersistentVolumeClaim {
	return store.List[*corev1.PersistentVolumeClaim](p.n.store.Snapshot())
}

func (p *backupPlane) VolumeOf(claim *corev1.PersistentVolumeClaim) (model.Volume, error) {
	// One that the ledger lacks is still the claim's, whose backups must fail.
	return model.Volume{Name: claim.Spec.VolumeName, Node: p.n.Name}, nil
}

func (p *backupPlane) Restores() (restores []model.Volume) {
	for v := range p.n.agent.Volumes.Ledger.State().Volumes.All() {
		if _, isBackup := backup.ParseSource(v.Source); isBackup && v.Copying() {
			restores = append(restores, v.Model(p.n.Name))
		}
	}
	return restores
}

func (p *backupPlane) Nodes() []director.Node {
	return []director.Node{{ID: p.n.Name, Key: p.n.agent.Backups.Key(), Orders: p.orders, Reports: p.n.agent.Backups.Reports()}}
}

func (p *backupPlane) Order(_ context.Context, _ string, orders []v1alpha1.BackupOrder) error {
	p.orders = orders
	p.n.agent.Backups.Steer(orders)
	return nil
}

func (p *backupPlane) Pods(_ context.Context, namespace string) ([]*corev1.Pod, error) {
	pods := slices.DeleteFunc(store.List[*corev1.Pod](p.n.store.Snapshot()), func(pod *corev1.Pod) bool { return pod.Namespace != namespace })
	for _, pod := range pods {
		// After a crash, one that is running seems not to be, and would go without its hooks.
		if pod.Status.Conditions == nil && !podspec.Ended(pod) && p.n.hasBegun(pod.UID) && time.Since(p.since) < reportPatience {
			return nil, fmt.Errorf("the kubelet has yet to report on pod %s", pod.Name)
		}
	}
	return pods, nil
}

func (p *backupPlane) Secret(_ context.Context, ref corev1.SecretReference) (*corev1.Secret, error) {
	return SecretAt(p.n.store.Snapshot(), ref)
}

// SecretAt returns a stored Secret, or model.ErrNotFound.
func SecretAt(objects store.Objects, ref corev1.SecretReference) (*corev1.Secret, error) {
	secret, ok := store.Get[*corev1.Secret](objects, ref.Namespace, ref.Name)
	if !ok {
		return nil, fmt.Errorf("its Secret %s/%s is %w", ref.Namespace, ref.Name, model.ErrNotFound)
	}
	return secret, nil
}

// change edits the store between two Applies, one of which could otherwise store an older status again.
func (p *backupPlane) change(edit func(store.Objects) error) error {
	p.n.changing.Lock()
	defer p.n.changing.Unlock()
	return p.n.store.Update(edit)
}

func (p *backupPlane) Create(_ context.Context, b *v1alpha1.Backup) (*v1alpha1.Backup, error) {
	return b, p.change(func(objects store.Objects) error {
		if objects.At(manifest.KeyOf(b)) != nil {
			return model.ErrConflict
		}
		objects.Put(stamp(b))
		return nil
	})
}

var errReplaced = errors.New("it has been changed or deleted meanwhile")

// replace stores an object in place of the version that it was copied from, or with remove deletes that.
func (p *backupPlane) replace(object manifest.Object, remove bool) error {
	return p.change(func(objects store.Objects) error {
		switch key := manifest.KeyOf(object); {
		case objects.At(key) == nil || objects.At(key).GetUID() != object.GetUID() || objects.At(key).GetGeneration() != object.GetGeneration():
			return fmt.Errorf("%s: %w", key, errReplaced)
		case remove:
			objects.Delete(key)
		default:
			objects.Put(object)
		}
		return nil
	})
}

func (p *backupPlane) SetStatus(_ context.Context, b *v1alpha1.Backup) (*v1alpha1.Backup, error) {
	return b, p.replace(b, false)
}

func (p *backupPlane) Delete(_ context.Context, b *v1alpha1.Backup) error { return p.replace(b, true) }

func (p *backupPlane) SetPolicyStatus(_ context.Context, policy *v1alpha1.BackupPolicy) error {
	if p.n.config.Transient {
		return nil
	}
	return p.replace(policy, false)
}

func (p *backupPlane) Exec(ctx context.Context, pod *corev1.Pod, container string, argv []string, output io.Writer) error {
	return control.Container{Kubelet: kubeletdir.Dir(p.n.KubeletDir()), Namespace: pod.Namespace, Pod: pod.Name, Name: container}.
		Exec(ctx, argv, remotecommand.StreamOptions{Stdout: io.Discard, Stderr: output})
}

// awaitBackup returns a Backup once it has ended.
func (n *Node) awaitBackup(ctx context.Context, key manifest.Key) (*v1alpha1.Backup, error) {
	for {
		objects, outdated := n.store.Watch()
		b, ok := objects.At(key).(*v1alpha1.Backup)
		if !ok {
			return nil, fmt.Errorf("%s has been deleted", key)
		} else if b.Status.Ended() {
			return b, nil
		}
		select {
		case <-outdated:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// awaitSource returns errCopying if a claim is to be restored from a Backup that has not ended, and then waits for that in the background.
func (n *Node) awaitSource(object manifest.Object) error {
	key := copySource(object)
	if b, ok := n.store.Snapshot().At(key).(*v1alpha1.Backup); !ok || b.Status.Ended() {
		return nil
	}
	return n.startCopy(object, func(ctx context.Context) (model.Volume, error) {
		_, err := n.awaitBackup(ctx, key)
		return model.Volume{}, err
	})
}

// opensBackups says whether a key is that of a BackupPolicy's Secret, which a restore needs.
func opensBackups(key manifest.Key, objects store.Objects) bool {
	return slices.ContainsFunc(store.List[*v1alpha1.BackupPolicy](objects), func(policy *v1alpha1.BackupPolicy) bool {
		return key == store.KeyFor[*corev1.Secret](policy.Spec.SecretRef.Namespace, policy.Spec.SecretRef.Name)
	})
}

// runBackup stores a Backup unless it has a UID, and returns it once it has ended. It returns nil if another has its name.
func (n *Node) runBackup(ctx context.Context, b *v1alpha1.Backup) (*v1alpha1.Backup, error) {
	if b.UID == "" {
		if _, err := (&backupPlane{n: n}).Create(ctx, b); errors.Is(err, model.ErrConflict) {
			return nil, nil
		} else if err != nil {
			return nil, err
		}
	}
	return n.awaitBackup(ctx, manifest.KeyOf(b))
}
