package standalone

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/backup"
	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/model/schedule"
	"berth.io/berth/internal/model/snapshot"
	"berth.io/berth/internal/standalone/store"
)

const storeSubject = "object store"

// Check returns what is wrong with a root's store, and where its claims and snapshots
// differ from volumes. It changes nothing, and works beside a node.
func Check(root string, volumes []model.Volume) ([]model.Finding, error) {
	contents, err := store.Read(filepath.Join(root, storeFile))
	switch {
	case errors.Is(err, fs.ErrNotExist) && hadNode(root):
		return []model.Finding{{Subject: storeSubject, Problem: "it is missing; run berth check --repair, start the node, and apply the manifests again"}}, nil
	case errors.Is(err, fs.ErrNotExist):
		return nil, nil
	case errors.Is(err, store.ErrDamaged):
		return []model.Finding{{Subject: storeSubject, Problem: err.Error()}}, nil
	case err != nil:
		return nil, err
	}
	var findings []model.Finding
	find := finderOf(volumes)
	for _, object := range contents.Objects.OfKinds("PersistentVolumeClaim", "Pod", "VolumeSnapshot", "SnapshotPolicy") {
		var problem error
		switch object := object.(type) {
		case *corev1.PersistentVolumeClaim:
			problem = cmp.Or(checkBetweenCopies(object, volumes, find), checkClaim(object, contents.Objects, find))
		case *corev1.Pod:
			problem = checkPodsClaims(object, contents.Objects, volumes)
		case *snapshot.VolumeSnapshot:
			problem = checkTaken(object, contents.Objects, find)
		case *v1alpha1.SnapshotPolicy:
			if trouble := schedule.Trouble(object.Status); trouble != "" {
				findings = append(findings, model.Finding{Subject: "snapshotpolicy " + object.Name, Problem: trouble})
			}
		}
		if problem != nil && object.GetDeletionTimestamp() == nil && (!errors.Is(problem, errInterrupted) || !Present(root)) {
			findings = append(findings, model.Finding{Subject: subjectOf(object), Problem: problem.Error()})
		}
	}
	return append(findings, checkBackups(contents.Objects)...), nil
}

// checkBackups reports the BackupPolicies that cannot be carried out, and the claims whose backups fail.
func checkBackups(objects store.Objects) (findings []model.Finding) {
	histories := backup.Histories(store.List[*v1alpha1.Backup](objects))
	for _, policy := range store.List[*v1alpha1.BackupPolicy](objects) {
		if ready := meta.FindStatusCondition(policy.Status.Conditions, v1alpha1.ConditionReady); ready != nil && ready.Status == metav1.ConditionFalse {
			findings = append(findings, model.Finding{Subject: "backuppolicy " + policy.Name, Problem: ready.Message})
			continue
		}
		for _, claim := range store.List[*corev1.PersistentVolumeClaim](objects) {
			history := histories[backup.Series{Policy: policy.Name, Namespace: claim.Namespace, Claim: claim.Name}]
			if !schedule.Selects(policy.Spec.Claims, claim) {
				continue
			}
			if trouble := history.Standing(policy, claim, time.Now()).Trouble; trouble != "" {
				findings = append(findings, model.Finding{Subject: subjectOf(claim), Problem: trouble})
			}
		}
	}
	return findings
}

// hadNode tells a standalone node's root from an agent's.
func hadNode(root string) bool { return files.Exists(root, lockFile) || files.Exists(root, storeFile) }

func subjectOf(object manifest.Object) string {
	kind := "claim "
	switch object.(type) {
	case *snapshot.VolumeSnapshot:
		kind = "snapshot "
	case *corev1.Pod:
		kind = "pod "
	}
	return kind + object.GetNamespace() + "/" + object.GetName()
}

// checkPodsClaims reports a pod that has outlived its claim's object, as after a lost store.
func checkPodsClaims(pod *corev1.Pod, objects store.Objects, volumes []model.Volume) error {
	for _, source := range pod.Spec.Volumes {
		if source.PersistentVolumeClaim == nil {
			continue
		}
		name := source.PersistentVolumeClaim.ClaimName
		_, stored := store.Get[*corev1.PersistentVolumeClaim](objects, pod.Namespace, name)
		kept := func(v model.Volume) bool {
			return !v.IsSnapshot() && v.ClaimNamespace == pod.Namespace && v.ClaimName == name
		}
		if !stored && slices.ContainsFunc(volumes, kept) {
			return fmt.Errorf("its claim %s is not in the store, though its volume is kept; apply the manifests again", name)
		}
	}
	return nil
}

// checkBetweenCopies reports a claim of whose volume the ledger has only a move's copies.
func checkBetweenCopies(claim *corev1.PersistentVolumeClaim, volumes []model.Volume, find volumeFinder) error {
	name := claim.Spec.VolumeName
	if v, missing := find(name); missing == nil && v.Of == "" || name == "" || !slices.ContainsFunc(volumes, func(v model.Volume) bool { return v.Of == name }) {
		return nil
	}
	return fmt.Errorf("a move has left only copies of its volume %s; the next start or berth check --repair commits one that is Received, and otherwise see berth volume keep", name)
}

// errInterrupted is no finding while a node runs, since the copy is then under way.
var errInterrupted = errors.New("berth stopped before it was finished")

func checkMade(object manifest.Object) error {
	if !unmade(object) {
		return nil
	}
	cause := errInterrupted
	if !pending(object) {
		cause = errors.New(copyFailure(object))
	}
	return fmt.Errorf("it was not made: %w; apply it again, or delete it", cause)
}

func checkClaim(claim *corev1.PersistentVolumeClaim, objects store.Objects, find volumeFinder) error {
	name := claim.Spec.VolumeName
	if name == "" && find.checkRecord(claim) == nil {
		return checkMade(claim)
	}
	if _, err := find(volumeNameOf(claim)); err != nil {
		return fmt.Errorf("its volume %s is not in the ledger", name)
	}
	if err := find.checkRecord(claim); err != nil {
		return fmt.Errorf("%w, so no pod gets it; run berth check --repair, or delete this claim, which leaves the volume", err)
	}
	if outgrown(claim) {
		return fmt.Errorf("it asks for %s, and has not grown from %s", claim.Spec.Resources.Requests.Storage(), claim.Status.Capacity.Storage())
	}
	if holder := boundClaim(name, objects); holder == nil || holder.UID != claim.UID {
		return fmt.Errorf("its volume %s is not bound to it; run berth check --repair", name)
	}
	return nil
}

func checkTaken(s *snapshot.VolumeSnapshot, objects store.Objects, find volumeFinder) error {
	if !s.Status.ReadyToUse {
		return checkMade(s)
	}
	v, err := find(snapshotName(s))
	if err != nil {
		return fmt.Errorf("its volume %s is not in the ledger", snapshotName(s))
	}
	if misnamed(v, objects) {
		return fmt.Errorf("its volume %s is recorded for snapshot %s/%s; run berth check --repair", v.Name, v.ClaimNamespace, v.ClaimName)
	}
	return nil
}
