package controller

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/component-helpers/storage/volume"
	"k8s.io/utils/ptr"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/backup"
	"berth.io/berth/internal/model/nodecapacity"
	"berth.io/berth/internal/model/placement"
)

// A restore that has failed is tried again after pauses that double between these, since each try may read all of the backup.
const (
	firstRestorePause = 5 * time.Second
	lastRestorePause  = backup.RetryPause
)

// backupOf indexes an unbound claim by the key of the Backup that it is to be restored from.
func backupOf(claim *corev1.PersistentVolumeClaim) []string {
	if source, _ := placement.DataSourceOf(claim); source != nil && source.Backup && claim.Spec.VolumeName == "" {
		return []string{source.Namespace + "/" + source.Name}
	}
	return nil
}

// restorer provisions the claims whose data source is a Backup, which upstream's provisioner leaves alone.
type restorer struct {
	*controller
	backups *kube.Cache[*v1alpha1.Backup]
	// failures maps a claim's key to its last failedRestore.
	failures sync.Map
	// asking lets each claim of a backup see where the last has gone.
	asking sync.Mutex
}

type failedRestore struct {
	claim types.UID
	at    time.Time
	pause time.Duration
}

func (r *restorer) restore(ctx context.Context, key string) error {
	claim := r.claims.Get(key)
	if claim == nil || claim.DeletionTimestamp != nil || backupOf(claim) == nil {
		r.failures.Delete(key)
		return nil
	}
	class := r.classOf(claim)
	if class == nil {
		r.restoreWork.AddAfter(key, firstRestorePause)
		return nil
	}
	if class.Provisioner != v1alpha1.CSIDriverName || waitsForPod(class) && claim.Annotations[selectedNode] == "" {
		return nil
	}
	stored, _ := r.failures.Load(key)
	last, _ := stored.(failedRestore)
	if last.claim != claim.UID {
		last = failedRestore{}
	}
	if left := time.Until(last.at.Add(last.pause)); left > 0 {
		r.restoreWork.AddAfter(key, left)
		return nil
	}
	err := r.provision(ctx, claim, class)
	if err == nil || errors.Is(err, placement.ErrSourcePending) {
		return nil
	}
	_, misfit := errors.AsType[*placement.Misfit](err)
	if code := status.Code(unavailable(err)); ctx.Err() != nil || code == codes.Unavailable || code == codes.Aborted || errors.Is(err, context.DeadlineExceeded) {
		return err
	}
	r.events.Event(claim, corev1.EventTypeWarning, v1alpha1.ReasonRestoreFailed, status.Convert(err).Message())
	next := failedRestore{claim.UID, time.Now(), firstRestorePause}
	if status.Code(err) == codes.InvalidArgument {
		next.pause = min(max(2*last.pause, firstRestorePause), lastRestorePause)
	}
	r.failures.Store(key, next)
	r.restoreWork.AddAfter(key, next.pause)
	if (misfit || status.Code(err) == codes.ResourceExhausted) && waitsForPod(class) {
		return kube.IgnoreNotFound(r.Client.Claims.Annotate(ctx, claim, selectedNode, "")) // The scheduler chooses again.
	}
	return nil
}

// provision takes a claim one step on: it asks for its volume, or once that is ready makes its PersistentVolume.
func (r *restorer) provision(ctx context.Context, claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass) error {
	v := r.volumes.Get(nodecapacity.VolumeName(claim))
	if v == nil || v.Status.Phase == v1alpha1.VolumeErased {
		return r.ask(ctx, claim, class, v)
	}
	if v.Status.Phase != v1alpha1.VolumeReady && v.Status.Phase != v1alpha1.VolumeRefused || len(r.persistent.Indexed(v.Name)) > 0 {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, writeTimeout)
	defer cancel()
	made, err := volumes{r.controller}.Create(ctx, model.DemandOf(v), []string{v.Spec.Node})
	if err != nil {
		return err
	}
	pv := made.PersistentVolume(class)
	metav1.SetMetaDataAnnotation(&pv.ObjectMeta, volume.AnnDynamicallyProvisioned, v1alpha1.CSIDriverName)
	pv.Spec.ClaimRef.UID, pv.Spec.AccessModes, pv.Spec.NodeAffinity = claim.UID, claim.Spec.AccessModes, made.NodeAffinity()
	pv.Spec.PersistentVolumeReclaimPolicy = ptr.Deref(class.ReclaimPolicy, corev1.PersistentVolumeReclaimDelete)
	if _, err = r.Client.PersistentVolumes.Create(ctx, pv); apierrors.IsAlreadyExists(err) {
		return nil
	} else if err == nil {
		r.events.Eventf(claim, corev1.EventTypeNormal, "Restored", "restored and verified volume %s on node %s", made.Name, made.Node)
	}
	return err
}

func (r *restorer) ask(ctx context.Context, claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass, erased *v1alpha1.Volume) error {
	demand, err := placement.FromClaim(claim, class, func(source placement.DataSource) (placement.Origin, error) {
		return backup.Origin(r.backups.Get(source.Namespace+"/"+source.Name), source)
	})
	if err == nil && erased != nil {
		err = r.discard(ctx, erased)
	}
	if err != nil {
		return err
	}
	var nodes []string
	if name := claim.Annotations[selectedNode]; name != "" {
		node := r.nodes.Get(name)
		if node == nil {
			return status.Errorf(codes.ResourceExhausted, "there is no node %q", name)
		}
		nodes = []string{nodecapacity.NodeID(node)}
	} else {
		r.asking.Lock()
		defer r.asking.Unlock()
		nodes = slices.DeleteFunc(append(r.siblingNodes(demand), r.rank(demand)...), func(id string) bool { return class.AllowedTopologies != nil && !r.allowed(class, id) })
		if len(nodes) == 0 {
			return fmt.Errorf("StorageClass %q allows no node that has an agent", class.Name)
		}
	}
	return r.schedule(ctx, demand, nodes)
}

// siblingNodes returns where a backup's other claims have been restored, the latest first, since one pod is to use them all.
func (r *restorer) siblingNodes(demand placement.Demand) (nodes []string) {
	own, _ := backup.ParseSource(demand.Source)
	siblings := slices.DeleteFunc(r.volumes.List(), func(v *v1alpha1.Volume) bool {
		source, _ := backup.ParseSource(v.Spec.Source)
		return source.ID != own.ID || source.Claim == own.Claim || v.Spec.ClaimNamespace != demand.ClaimNamespace || !nodecapacity.Holds(v)
	})
	slices.SortFunc(siblings, func(a, b *v1alpha1.Volume) int { return b.CreationTimestamp.Compare(a.CreationTimestamp.Time) })
	for _, v := range siblings {
		nodes = append(nodes, v.Spec.Node)
	}
	return nodes
}

// allowed says whether a class's topologies have the node with that ID.
func (r *restorer) allowed(class *storagev1.StorageClass, id string) bool {
	return slices.ContainsFunc(r.nodes.Indexed(id), func(node *corev1.Node) bool {
		return slices.ContainsFunc(class.AllowedTopologies, func(term corev1.TopologySelectorTerm) bool {
			return !slices.ContainsFunc(term.MatchLabelExpressions, func(e corev1.TopologySelectorLabelRequirement) bool {
				return !slices.Contains(e.Values, node.Labels[e.Key])
			})
		})
	})
}
