package standalone

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"time"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/node/agent"
	"berth.io/berth/internal/node/supervisor"
	"berth.io/berth/internal/standalone/store"
	"berth.io/berth/internal/storage"
)

// Repair is storage.Repair. If a standalone node has had the root, it also replaces a
// lost or damaged store, and repairs what it can prove between that and the ledger.
func (m Machine) Repair(ctx context.Context, log *slog.Logger) ([]model.Repair, error) {
	config := storage.Config{Root: m.Root, NodeID: m.Name, Log: log}
	if !hadNode(m.Root) {
		return storage.Repair(ctx, config, nil)
	}
	lock, err := durable.Lock(filepath.Join(m.Root, lockFile))
	if err != nil {
		return nil, err
	}
	defer lock.Close()
	supervisor.FreeSpace(m.Root, supervisor.ChangePieces)
	repairs, err := replaceStore(filepath.Join(m.Root, storeFile))
	if err != nil {
		return repairs, err
	}
	objects, err := Stored(m.Root)
	if err != nil {
		return repairs, err
	}
	more, err := storage.Repair(ctx, config, m.pools(objects))
	if repairs = append(repairs, more...); err != nil {
		return repairs, err
	}
	core, err := storage.Open(ctx, config)
	if err != nil {
		return repairs, err
	}
	repairs = append(repairs, agent.RecoverMoves(ctx, core)...)
	renamed, err := renameSnapshots(ctx, core, objects)
	rebound, failure := m.repairClaims(ctx, core, objects)
	return append(append(repairs, renamed...), rebound...), errors.Join(err, failure, core.Close())
}

// replaceStore leaves a store that opens. The next node completes it with the kubelet's pods.
func replaceStore(path string) ([]model.Repair, error) {
	const next = "; start the node, which keeps its pods, and apply the manifests again"
	contents, done := store.Contents{State: store.Partial}, "it was missing, and is now empty"
	switch _, err := store.Read(path); {
	case errors.Is(err, store.ErrDamaged):
		if contents.Objects, err = store.Salvage(path); err != nil {
			return nil, err
		}
		dropHalves(contents.Objects)
		kept := path + ".corrupt-" + time.Now().UTC().Format("20060102T150405.000000000Z")
		if err := os.Link(path, kept); err != nil {
			return nil, err
		}
		done = fmt.Sprintf("it was damaged, and is kept as %s; %d sound objects were saved", kept, len(contents.Objects.All()))
	case !errors.Is(err, fs.ErrNotExist):
		return nil, err
	}
	if err := store.Create(path, contents); err != nil {
		return nil, err
	}
	return []model.Repair{{Subject: storeSubject, Done: done + next}}, nil
}

// repairClaims settles a claim's volume where two of the store, the ledger and the label say that it is the claim's.
func (m Machine) repairClaims(ctx context.Context, core *storage.Engine, objects store.Objects) (repairs []model.Repair, err error) {
	for _, claim := range store.List[*corev1.PersistentVolumeClaim](objects) {
		v, missing := core.Volumes.Get(claim.Spec.VolumeName)
		if missing != nil || claim.DeletionTimestamp != nil {
			continue
		}
		if volumeFinder(core.Volumes.Get).checkRecord(claim) != nil {
			label, ok := core.View().LabelBinding(v.Name)
			if !ok || label.Namespace != claim.Namespace || label.Name != claim.Name {
				continue
			}
			if err := core.Volumes.Rebind(ctx, v.Name, label); err != nil {
				return repairs, err
			}
			repairs = append(repairs, model.Repair{Subject: "volume " + v.Name, Done: "recorded for " + subjectOf(claim) + ", as its label says"})
		}
		if holder := boundClaim(v.Name, objects); holder == nil || holder.UID != claim.UID {
			if err := m.unbind(claim); err != nil {
				return repairs, err
			}
			repairs = append(repairs, model.Repair{Subject: subjectOf(claim), Done: "it will be bound to volume " + v.Name + " again"})
		}
	}
	return repairs, nil
}

// unbind leaves a claim to get its volume back by name.
func (m Machine) unbind(claim *corev1.PersistentVolumeClaim) error {
	s, err := store.Open(filepath.Join(m.Root, storeFile), func(manifest.Key) bool { return true })
	if err != nil {
		return err
	}
	return errors.Join(s.Edit(func(objects store.Objects) {
		objects.Put(unbound(claim))
		objects.Delete(store.KeyFor[*corev1.PersistentVolume]("", claim.Spec.VolumeName))
	}), s.Close())
}

// relocatePools makes the Pools that lay under a copied or moved root follow it.
func relocatePools(root string, objects store.Objects) error {
	moved, err := storage.RelocatePools(root, store.List[*v1alpha1.Pool](objects))
	if errors.Is(err, fs.ErrPermission) {
		return nil // A dry run takes a root that it may not read for an empty one.
	}
	for _, pool := range moved {
		objects.Put(pool)
	}
	return err
}
