package standalone

import (
	"cmp"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"slices"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/standalone/store"
	"berth.io/berth/internal/standalone/workload"
)

// jobsFile is a copy of the work that Jobs have done. The kubelet keeps nothing of
// a pod that has ended, so without it a lost store would have that work done again.
const jobsFile = "jobs.json"

// jobProgress returns the Jobs that have finished or have pods that ended, each before those pods.
func jobProgress(objects store.Objects) store.Items {
	items, owned := store.Items{}, podsByOwner(objects)
	for _, job := range store.List[*batchv1.Job](objects) {
		progress := store.Items{job}
		for _, pod := range owned[job.UID] {
			if podspec.Ended(pod) {
				progress = append(progress, pod)
			}
		}
		if _, finished := workload.Finished(job); finished || len(progress) > 1 {
			items = append(items, progress...)
		}
	}
	return items
}

// saveJobs brings jobsFile up to date. It needs n.changing.
func (n *Node) saveJobs() error {
	items, path := jobProgress(n.store.Snapshot()), filepath.Join(n.Root, jobsFile)
	_, missing := os.Lstat(path)
	switch {
	case n.config.Transient, missing != nil && len(items) == 0:
		return nil
	case len(items) == 0:
		return errors.Join(os.Remove(path), durable.SyncDir(n.Root))
	case missing == nil && slices.Equal(items, n.savedJobs):
		return nil
	}
	text, err := json.Marshal(items)
	if err == nil {
		err = durable.WriteFile(path, text, 0o600)
	}
	if err == nil {
		n.savedJobs = items
	}
	return err
}

// lostJobs returns what jobsFile holds, but for the Jobs that the store knows to have been replaced.
func (n *Node) lostJobs(stored store.Objects) store.Objects {
	path := filepath.Join(n.Root, jobsFile)
	items, err := files.ReadJSON[store.Items](path)
	if files.IgnoreMissing(err) != nil {
		n.log.Warn("cannot recall what Jobs had done, so one that is applied again runs again", "file", path, "error", err)
		return store.Objects{}
	}
	found := store.NewObjects()
	for _, object := range items {
		switch object := object.(type) {
		case *batchv1.Job:
			found.Put(cmp.Or[manifest.Object](stored.At(manifest.KeyOf(object)), object))
		case *corev1.Pod:
			if metav1.GetControllerOfNoCopy(object) != nil && hasOwner(object, found) {
				found.Put(object)
			}
		}
	}
	return found
}
