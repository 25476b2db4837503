// Package lifecycle_test grows, snapshots, restores and clones claims through the
// berth binary, on one machine with real containers.
package lifecycle_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"berth.io/berth/internal/model"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
)

func TestMain(m *testing.M) { testbed.Main(m) }

func object(apiVersion, kind, name, fields string) string {
	return fmt.Sprintf("---\n{apiVersion: %s, kind: %s, metadata: {name: %s}, %s}\n", apiVersion, kind, name, fields)
}

func class(name, parameters, fields string) string {
	return object("storage.k8s.io/v1", "StorageClass", name, "provisioner: csi.berth.io, parameters: {"+parameters+"}, "+fields)
}

func claim(name, size string, spec ...string) string {
	spec = append(spec, "accessModes: [ReadWriteOnce], resources: {requests: {storage: "+size+"}}")
	return object("v1", "PersistentVolumeClaim", name, "spec: {"+strings.Join(spec, ", ")+"}")
}

// user returns a pod that has the claim of its own name at /data.
func user(name string) string {
	return object("v1", "Pod", name, fmt.Sprintf(`spec: {volumes: [{name: data, persistentVolumeClaim: {claimName: %s}}], containers: [
{name: main, image: %q, command: [sh, -c, "trap 'exit 0' TERM; sleep 9999 & wait"], volumeMounts: [{name: data, mountPath: /data}]}]}`, name, berthnode.Image))
}

func snapshot(name, spec string) string {
	return object("snapshot.storage.k8s.io/v1", "VolumeSnapshot", name, "spec: {"+spec+"}")
}

func of(claim string) string { return "source: {persistentVolumeClaimName: " + claim + "}" }

func fromSnapshot(name string) string {
	return "dataSource: {apiGroup: snapshot.storage.k8s.io, kind: VolumeSnapshot, name: " + name + "}"
}

// volumeOf returns the zero Volume if no claim or snapshot of that name has one.
func volumeOf(b *berthnode.Berth, name string) model.Volume {
	volumes := append(berthnode.Items[model.Volume](b, "volumes"), model.Volume{})
	return volumes[slices.IndexFunc(volumes, func(v model.Volume) bool { return v.ClaimName == name || v.Name == "" })]
}

func says(t *testing.T, text, part string) {
	t.Helper()
	if !strings.Contains(text, part) {
		t.Errorf("%q is not in:\n%s", part, text)
	}
}

// refused expects bad input, for that cause.
func refused(t *testing.T, b *berthnode.Berth, manifests, cause string) {
	t.Helper()
	result := b.Run(manifests, "apply", "-f", "-")
	if says(t, result.Stderr, cause); result.Status != 2 {
		t.Errorf("exit status %d, want 2", result.Status)
	}
}
