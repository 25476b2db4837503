//go:build root

package standalone

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/standalone/store"
)

// spreadPod is a pod and its claims, all spread and of a class that waits for it.
func spreadPod(pool string, claims ...string) string {
	text := fmt.Sprintf("---\n{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: late}, provisioner: csi.berth.io, parameters: {pool: %s}, volumeBindingMode: WaitForFirstConsumer}\n", pool)
	var volumes []string
	for _, name := range claims {
		text += fmt.Sprintf(`---
{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: %s, annotations: {berth.io/spread: db}},
  spec: {storageClassName: late, volumeMode: Block, accessModes: [ReadWriteOnce], resources: {requests: {storage: 4Mi}}}}
`, name)
		volumes = append(volumes, fmt.Sprintf("{name: %s, persistentVolumeClaim: {claimName: %[1]s}}", name))
	}
	return text + "---\n{apiVersion: v1, kind: Pod, metadata: {name: db}, spec: {containers: [{name: m, image: i}], volumes: [" + strings.Join(volumes, ", ") + "]}}"
}

func TestADryRunWhyAndBindingAgreeOnSpreadClaims(t *testing.T) {
	for name, c := range map[string]struct {
		text string
		fits bool
	}{
		"two on two disks":      {spreadPod("fast", "a", "b"), true},
		"three on two disks":    {spreadPod("fast", "a", "b", "c"), false},
		"one on one filesystem": {spreadPod("default", "a"), true},
		"two on one filesystem": {spreadPod("default", "a", "b"), false},
	} {
		t.Run(name, func(t *testing.T) {
			n := lvmNode(t)
			agrees := func(what string, err error) {
				if (err == nil) != c.fits || err != nil && !strings.Contains(err.Error(), v1alpha1.SpreadAnnotation) {
					t.Errorf("%s gives %v", what, err)
				}
			}
			set, err := manifest.Parse("test.yaml", []byte(c.text))
			if err != nil {
				t.Fatal(err)
			}
			// Place and Why look at the machine for themselves, and find no lvm pool without device-mapper.
			visible := strings.Contains(name, "filesystem")
			if visible {
				_, err = n.Place(t.Context(), set, n.store.Snapshot())
			} else {
				p := placer{
					machine: n.Machine, objects: overlay(n.store.Snapshot(), set), capacity: n.agent.Capacity(), find: n.agent.Volumes.Get,
					pods: PodsOf(set.Documents[len(set.Documents)-1].Object), placed: map[manifest.Key]string{},
				}
				for _, d := range set.Documents {
					err = errors.Join(err, d.Locate(p.placeClaims(d.Object)))
				}
			}
			agrees("a dry run", err)

			var objects []manifest.Object
			for _, d := range set.Documents {
				objects = append(objects, stamp(d.Object))
			}
			if err := n.put(objects...); err != nil {
				t.Fatal(err)
			}
			pod, _ := store.Get[*corev1.Pod](n.store.Snapshot(), "default", "db")
			if report, err := n.Why(t.Context(), pod, n.store.Snapshot()); err != nil || visible && report.Blocked == c.fits {
				t.Errorf("berth why gives %+v (%v)", report, err)
			}
			agrees("binding", n.place(t.Context(), pod))
		})
	}
}
