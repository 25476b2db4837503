package standalone

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"testing"

	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/node/agent"
	"berth.io/berth/internal/standalone/routes"
	"berth.io/berth/internal/standalone/store"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// wantError expects an error that has each of the parts.
func wantError(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Errorf("got %v, want an error with %q", err, part)
		}
	}
}

// openNode returns a node that has no kubelet. Raw volumes in its default Pool need no root.
func openNode(t *testing.T, root string) *Node {
	t.Helper()
	n, err := Open(t.Context(), Config{Machine: Machine{Root: root, Name: "node"}, Agent: agent.Config{NoDeviceMapper: true}, Log: slog.New(slog.DiscardHandler)})
	check(t, err)
	close(n.kubeletGone)
	return n
}

// runNode is openNode with a reconciler. The node stops, and is closed, with stop or the test.
func runNode(t *testing.T, root string) (n *Node, stop func()) {
	t.Helper()
	n = openNode(t, root)
	ctx, cancel := context.WithCancel(t.Context())
	n.life = ctx
	var running sync.WaitGroup
	running.Go(func() { n.keepReconciling(ctx) })
	stop = sync.OnceFunc(func() {
		cancel()
		running.Wait()
		check(t, n.Close())
	})
	t.Cleanup(stop)
	return n, stop
}

func parse(t *testing.T, text string) store.Items {
	t.Helper()
	set, err := manifest.Parse("test.yaml", []byte(text))
	check(t, err)
	return store.ItemsOf(set)
}

// one returns a document's object, as if it had just been stored.
func one[T manifest.Object](t *testing.T, text string) T {
	t.Helper()
	return stamp(parse(t, text)[0].(T))
}

func applyText(t *testing.T, n *Node, text string) error {
	t.Helper()
	_, err := n.Apply(t.Context(), parse(t, text))
	return err
}

func eraseKeys(t *testing.T, n *Node, keys ...manifest.Key) error {
	_, err := n.Delete(t.Context(), routes.Deletion{Keys: keys, Erase: true})
	return err
}

// wantVolumes expects the ledger to hold ready volumes for these objects, and nothing else.
func wantVolumes(t *testing.T, n *Node, names ...string) {
	t.Helper()
	var got []string
	for _, v := range n.agent.View().Records() {
		if got = append(got, v.ClaimName); v.State != model.VolumeReady {
			t.Errorf("the volume of %s is %s", v.ClaimName, v.State)
		}
	}
	if slices.Sort(got); !slices.Equal(got, names) {
		t.Errorf("the ledger has volumes for %v, want %v", got, names)
	}
}

func wantStored(t *testing.T, n *Node, key manifest.Key, want bool) {
	t.Helper()
	if got := n.store.Snapshot().At(key) != nil; got != want {
		t.Errorf("%s is stored: %t, want %t", key, got, want)
	}
}

func keyOf(kind, name string) manifest.Key {
	return manifest.Key{Kind: kind, Namespace: "default", Name: name}
}

func claimKey(name string) manifest.Key { return keyOf("PersistentVolumeClaim", name) }

func document(apiVersion, kind, name, fields string) string {
	return fmt.Sprintf("---\n{apiVersion: %s, kind: %s, metadata: {name: %s}, %s}\n", apiVersion, kind, name, fields)
}

// immediateClass is the default class, which binds a claim without waiting for a pod.
const immediateClass = "---\n{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: default}, " +
	"provisioner: csi.berth.io, parameters: {pool: default}, volumeBindingMode: Immediate, allowVolumeExpansion: true}\n"

func claimSpec(fields ...string) string {
	return "spec: {" + strings.Join(append(fields, "volumeMode: Block, accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}"), ", ") + "}"
}

func claimText(name string, fields ...string) string {
	return document("v1", "PersistentVolumeClaim", name, claimSpec(fields...))
}

func snapshotText(name, claim string) string {
	return document("snapshot.storage.k8s.io/v1", "VolumeSnapshot", name, "spec: {source: {persistentVolumeClaimName: "+claim+"}}")
}

func cloneOf(claim string) string {
	return "dataSource: {kind: PersistentVolumeClaim, name: " + claim + "}"
}

const restoreOfS = "dataSource: {apiGroup: snapshot.storage.k8s.io, kind: VolumeSnapshot, name: s}"

func podText(name string, fields ...string) string {
	return document("v1", "Pod", name, "spec: {"+strings.Join(append(fields, "containers: [{name: main, image: busybox}]"), ", ")+"}")
}

func usingClaim(name string) string {
	return "volumes: [{name: data, persistentVolumeClaim: {claimName: " + name + "}}]"
}

func workloadText(kind, name string, replicas int) string {
	return document("apps/v1", kind, name, fmt.Sprintf("spec: {replicas: %d, selector: {matchLabels: {a: b}}, "+
		"template: {metadata: {labels: {a: b}}, spec: {containers: [{name: main, image: busybox}]}}}", replicas))
}
