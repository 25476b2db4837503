package cli

import (
	"context"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/component-helpers/storage/volume"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/cluster/inspect"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/node/control"
	"berth.io/berth/internal/standalone"
	"berth.io/berth/internal/standalone/routes"
	"berth.io/berth/internal/standalone/store"
)

// backupSite is the cluster or the machine that berth backup works on.
type backupSite interface {
	policies(ctx context.Context) ([]*v1alpha1.BackupPolicy, error)
	secret(ctx context.Context, ref corev1.SecretReference) (*corev1.Secret, error)
	backups(ctx context.Context, namespace string) ([]*v1alpha1.Backup, error)
	claims(ctx context.Context, namespace string) ([]*corev1.PersistentVolumeClaim, error)
	hasClass(ctx context.Context, name string) (bool, error)
	jobs(ctx context.Context) ([]model.Job, error)
	// run makes a Backup unless it is stored already, and returns it once it has ended.
	run(ctx context.Context, b *v1alpha1.Backup) (*v1alpha1.Backup, error)
	delete(ctx context.Context, b *v1alpha1.Backup) error
	// restore makes claims, and says whether they are filled now or only when a pod uses them.
	restore(ctx context.Context, claims []*corev1.PersistentVolumeClaim, node string) (filled bool, _ error)
}

// machineSite is a standalone node that is running.
type machineSite struct{ a *app }

func stored[T manifest.Object](ctx context.Context, s machineSite, namespace string) (objects []T, _ error) {
	state, err := s.a.stateOnceStarted(ctx)
	for _, object := range store.List[T](state.Objects.Objects()) {
		if namespace == "" || object.GetNamespace() == namespace {
			objects = append(objects, object)
		}
	}
	return objects, err
}

func (s machineSite) policies(ctx context.Context) ([]*v1alpha1.BackupPolicy, error) {
	return stored[*v1alpha1.BackupPolicy](ctx, s, "")
}

func (s machineSite) backups(ctx context.Context, namespace string) ([]*v1alpha1.Backup, error) {
	return stored[*v1alpha1.Backup](ctx, s, namespace)
}

func (s machineSite) claims(ctx context.Context, namespace string) ([]*corev1.PersistentVolumeClaim, error) {
	return stored[*corev1.PersistentVolumeClaim](ctx, s, namespace)
}

func (s machineSite) secret(ctx context.Context, ref corev1.SecretReference) (*corev1.Secret, error) {
	state, err := s.a.stateOnceStarted(ctx)
	if err != nil {
		return nil, err
	}
	return standalone.SecretAt(state.Objects.Objects(), ref)
}

func (s machineSite) hasClass(ctx context.Context, name string) (bool, error) {
	state, err := s.a.stateOnceStarted(ctx)
	_, has := store.Get[*storagev1.StorageClass](state.Objects.Objects(), "", name)
	return has || name == standalone.DefaultName, err
}

func (s machineSite) jobs(ctx context.Context) ([]model.Job, error) {
	return control.Jobs.Call(ctx, s.a.root, control.Nothing{})
}

func (s machineSite) run(ctx context.Context, b *v1alpha1.Backup) (*v1alpha1.Backup, error) {
	ended, err := routes.RunBackup.Call(ctx, s.a.root, b)
	if err == nil && ended == nil {
		err = fmt.Errorf("%s %w", manifest.KeyOf(b), model.ErrConflict)
	}
	return ended, err
}

func (s machineSite) delete(ctx context.Context, b *v1alpha1.Backup) error {
	_, err := routes.Delete.Call(ctx, s.a.root, routes.Deletion{Keys: []manifest.Key{manifest.KeyOf(b)}})
	return err
}

func (s machineSite) restore(ctx context.Context, claims []*corev1.PersistentVolumeClaim, _ string) (bool, error) {
	var items store.Items
	for _, claim := range claims {
		items = append(items, claim)
	}
	_, err := routes.Apply.Call(ctx, s.a.root, items)
	return true, err
}

// clusterPoll is how often a command that waits asks the API server again.
const clusterPoll = 250 * time.Millisecond

// clusterSite is a cluster, with the caller's own rights.
type clusterSite struct {
	a      *app
	client *kube.Client
}

func (s clusterSite) policies(ctx context.Context) ([]*v1alpha1.BackupPolicy, error) {
	return s.client.BackupPolicies.List(ctx)
}

func (s clusterSite) secret(ctx context.Context, ref corev1.SecretReference) (*corev1.Secret, error) {
	return s.client.Secrets.In(ref.Namespace).Get(ctx, ref.Name)
}

func (s clusterSite) backups(ctx context.Context, namespace string) ([]*v1alpha1.Backup, error) {
	return s.client.Backups.In(namespace).List(ctx)
}

func (s clusterSite) claims(ctx context.Context, namespace string) ([]*corev1.PersistentVolumeClaim, error) {
	return s.client.Claims.In(namespace).List(ctx)
}

func (s clusterSite) hasClass(ctx context.Context, name string) (bool, error) {
	class, err := s.client.Classes.Find(ctx, name)
	return class != nil && class.Provisioner == v1alpha1.CSIDriverName, err
}

func (s clusterSite) jobs(ctx context.Context) ([]model.Job, error) {
	return inspect.Jobs(ctx, s.client, "")
}

func (s clusterSite) run(ctx context.Context, b *v1alpha1.Backup) (_ *v1alpha1.Backup, err error) {
	if b.UID == "" {
		asked := b
		if b, err = s.client.Backups.Create(ctx, asked); apierrors.IsAlreadyExists(err) {
			return nil, fmt.Errorf("%s %w", manifest.KeyOf(asked), model.ErrConflict)
		} else if apierrors.IsNotFound(err) && s.createNamespace(ctx, asked) == nil {
			b, err = s.client.Backups.Create(ctx, asked)
		}
	}
	for began := time.Now(); err == nil && !b.Status.Ended(); {
		if b.Status.Phase == "" && time.Since(began) > time.Minute {
			return nil, fmt.Errorf("berth's controller has not taken up Backup %s; it may yet", kube.Key(b))
		}
		if err = async.Sleep(ctx, clusterPoll); err == nil {
			b, err = s.client.Backups.In(b.Namespace).Get(ctx, b.Name)
		}
	}
	return b, err
}

// createNamespace makes the namespace of a backup that is being restored into a new cluster.
func (s clusterSite) createNamespace(ctx context.Context, b *v1alpha1.Backup) error {
	if b.Spec.ID == "" {
		return errors.ErrUnsupported
	}
	_, err := s.client.Namespaces.Create(ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: b.Namespace}})
	if err == nil {
		s.a.notify("created namespace " + b.Namespace)
	}
	return err
}

func (s clusterSite) delete(ctx context.Context, b *v1alpha1.Backup) error {
	return s.client.Backups.Delete(ctx, b)
}

func (s clusterSite) restore(ctx context.Context, claims []*corev1.PersistentVolumeClaim, node string) (filled bool, err error) {
	if node != "" {
		if _, err := s.client.Nodes.Get(ctx, node); err != nil {
			return false, err
		}
	}
	for i, claim := range claims {
		if node != "" {
			metav1.SetMetaDataAnnotation(&claim.ObjectMeta, volume.AnnSelectedNode, node)
		}
		if claims[i], err = s.client.Claims.Create(ctx, claim); err != nil {
			return false, err
		}
	}
	filled = true
	for _, claim := range claims {
		if claim.Spec.StorageClassName == nil {
			return false, fmt.Errorf("claim %s has no StorageClass, and the cluster has no default; delete it, and give --class", kube.Key(claim))
		}
		class, err := s.client.Classes.Get(ctx, *claim.Spec.StorageClassName)
		if err != nil {
			return false, err
		}
		if class.Provisioner != v1alpha1.CSIDriverName {
			return false, fmt.Errorf("claim %s has got StorageClass %q, which is not berth's; delete it, and give --class", kube.Key(claim), class.Name)
		}
		if node == "" && *class.VolumeBindingMode == storagev1.VolumeBindingWaitForFirstConsumer {
			filled = false
		} else if err := s.awaitRestore(ctx, claim); err != nil {
			return false, err
		}
	}
	return filled, nil
}

func (s clusterSite) awaitRestore(ctx context.Context, claim *corev1.PersistentVolumeClaim) (err error) {
	for claim.Status.Phase != corev1.ClaimBound {
		events, err := s.client.Events.In(claim.Namespace).Where("involvedObject.uid", string(claim.UID)).List(ctx)
		if err != nil {
			return err
		}
		for _, event := range events {
			if event.Reason == v1alpha1.ReasonRestoreFailed {
				return fmt.Errorf("claim %s is not restored: %s; it is tried again until you delete it", kube.Key(claim), event.Message)
			}
		}
		if err := async.Sleep(ctx, clusterPoll); err != nil {
			return err
		}
		if claim, err = s.client.Claims.In(claim.Namespace).Get(ctx, claim.Name); err != nil {
			return err
		}
	}
	return nil
}
