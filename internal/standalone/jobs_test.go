package standalone

import (
	"os"
	"path/filepath"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/standalone/routes"
	"berth.io/berth/internal/standalone/store"
)

func TestAJobDoesNotRepeatItsWorkAfterALostStore(t *testing.T) {
	const job = `{apiVersion: batch/v1, kind: Job, metadata: {name: migrate}, spec: {completions: 2,
  template: {spec: {restartPolicy: Never, containers: [{name: main, image: busybox}]}}}}`
	var n *Node
	root := t.TempDir()
	// reapply applies the Job to a new store, and returns the pods that are to run.
	reapply := func(wantEnded, wantActive int) (active []*corev1.Pod) {
		t.Helper()
		if n != nil {
			check(t, n.Close())
			check(t, os.Remove(filepath.Join(root, storeFile)))
		}
		n = openNode(t, root)
		check(t, applyText(t, n, job))
		pods := store.List[*corev1.Pod](n.store.Snapshot())
		for _, pod := range pods {
			if !podspec.Ended(pod) {
				active = append(active, pod)
			}
		}
		if len(active) != wantActive || len(pods) != wantEnded+wantActive {
			t.Fatalf("%d of %d pods are to run, and not %d of %d", len(active), len(pods), wantActive, wantEnded+wantActive)
		}
		return active
	}
	for ended := range 2 {
		pod := reapply(ended, 1)[0].DeepCopy()
		pod.Status.Phase = corev1.PodSucceeded
		check(t, n.cluster.UpdatePodStatus(t.Context(), pod))
		n.reconcile(t.Context())
	}
	reapply(2, 0)

	_, _, err := n.unstore(t.Context(), routes.Deletion{Keys: []manifest.Key{{Kind: "Job", Namespace: "default", Name: "migrate"}}})
	check(t, err)
	reapply(0, 1)
	check(t, n.Close())
}
