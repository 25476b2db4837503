// Package dra_test uses ResourceClaims on a standalone node, through the real binary.
package dra_test

import (
	"bytes"
	"fmt"
	"os"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/model"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
)

const diskBytes = 32 << 20

func TestMain(m *testing.M) { testbed.Main(m) }

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func contains(t *testing.T, text string, wanted ...string) {
	t.Helper()
	for _, want := range wanted {
		if !strings.Contains(text, want) {
			t.Errorf("%q is missing from:\n%s", want, text)
		}
	}
}

func documents(all ...string) string { return strings.Join(all, "\n---\n") }

func pool(afterUse string, disks ...*testbed.Disk) string {
	var paths []string
	for _, d := range disks {
		paths = append(paths, fmt.Sprintf("%q", d.Link()))
	}
	return fmt.Sprintf(`{apiVersion: berth.io/v1alpha1, kind: Pool, metadata: {name: raw},
  spec: {disks: {paths: [%s]}, whole: {via: [CSI, DevicePlugin, DRA], afterUse: %s}}}`, strings.Join(paths, ", "), afterUse)
}

func opaque(parameters string) string {
	return fmt.Sprintf(`[{opaque: {driver: dra.berth.io, parameters: {apiVersion: berth.io/v1alpha1, kind: DeviceParameters, %s}}}]`, parameters)
}

// devices is the spec of a claim for one disk.
func devices(parameters string) string {
	return fmt.Sprintf(`{devices: {requests: [{name: disk, exactly: {deviceClassName: disk.berth.io}}], config: %s}}`, opaque(parameters))
}

func claim(name, spec string) string {
	return fmt.Sprintf(`{apiVersion: resource.k8s.io/v1, kind: ResourceClaim, metadata: {name: %s}, spec: %s}`, name, spec)
}

func template(name, spec string) string {
	return fmt.Sprintf(`{apiVersion: resource.k8s.io/v1, kind: ResourceClaimTemplate, metadata: {name: %s}, spec: {spec: %s}}`, name, spec)
}

func idlePod(name, spec, resources string) string {
	return fmt.Sprintf(`{apiVersion: v1, kind: Pod, metadata: {name: %s}, spec: {%s terminationGracePeriodSeconds: 0,
  containers: [{name: main, image: "%s", imagePullPolicy: Never, command: [sleep, "3600"], resources: {%s}}]}}`, name, spec, berthnode.Image, resources)
}

// pod uses the claim or template that source names.
func pod(name, source string) string {
	return idlePod(name, "resourceClaims: [{name: it, "+source+"}],", "claims: [{name: it}]")
}

func running(pod *corev1.Pod) bool { return pod.Status.Phase == corev1.PodRunning }

func saying(text string) func(*corev1.Pod) bool {
	return func(pod *corev1.Pod) bool { return strings.Contains(pod.Status.Message, text) }
}

func health(want corev1.ResourceHealthStatus) func(*corev1.Pod) bool {
	return func(pod *corev1.Pod) bool {
		statuses := pod.Status.ContainerStatuses
		return len(statuses) > 0 && len(statuses[0].AllocatedResourcesStatus) > 0 && statuses[0].AllocatedResourcesStatus[0].Resources[0].Health == want
	}
}

func awaitState(t *testing.T, b *berthnode.Berth, disk *testbed.Disk, want model.DiskState) {
	t.Helper()
	testbed.Eventually(t, func() error {
		if got := berthnode.Items[model.Disk](b, "disks", disk.Path)[0]; got.State != want {
			return fmt.Errorf("%s is %s (%s), want %s", disk.Path, got.State, got.Reason, want)
		}
		return nil
	})
}

func content(t *testing.T, disk *testbed.Disk) []byte {
	t.Helper()
	data, err := os.ReadFile(disk.File)
	check(t, err)
	return data
}

func awaitWiped(t *testing.T, b *berthnode.Berth, disks ...*testbed.Disk) {
	t.Helper()
	for _, disk := range disks {
		if awaitState(t, b, disk, model.DiskPooled); len(bytes.Trim(content(t, disk), "\x00")) > 0 {
			t.Errorf("%s is not all zeros", disk.Path)
		}
	}
}
