// Package disks_test uses disks and devices as an operator does: through the
// real binary, with real containers and loop devices.
package disks_test

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"berth.io/berth/internal/model"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
)

func TestMain(m *testing.M) { testbed.Main(m) }

const diskBytes = 16 << 20

// pool is a Pool of these disks, open to claims and limits.
func pool(name, afterUse string, disks ...*testbed.Disk) string {
	var links []string
	for _, d := range disks {
		links = append(links, d.Link())
	}
	return fmt.Sprintf(`---
apiVersion: berth.io/v1alpha1
kind: Pool
metadata: {name: %s}
spec:
  disks: {paths: [%s]}
  whole: {via: [CSI, DevicePlugin], afterUse: %s}
`, name, strings.Join(links, ", "), afterUse)
}

// tenant is a pod with these limits, whose container ends when /tmp/end appears.
func tenant(name, limits string) string {
	return fmt.Sprintf(`---
apiVersion: v1
kind: Pod
metadata: {name: %s}
spec:
  terminationGracePeriodSeconds: 0
  containers:
    - name: main
      image: %s
      command: [sh, -c, 'trap exit TERM; until [ -e /tmp/end ]; do sleep 0.1; done']
      resources: {limits: {%s}}
`, name, berthnode.Image, limits)
}

const (
	oneDisk     = "disk.berth.io/raw: 1"
	writeSecret = `echo secret | dd of=$BERTH_DISKS bs=1M seek=7 conv=fsync status=none`
	readAll     = `tr -d '\0' < $BERTH_DISKS`
)

func write(t *testing.T, path, content string) string {
	t.Helper()
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func read(t *testing.T, path string) []byte {
	t.Helper()
	content, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return content
}

func example(name string) string { return filepath.Join(testbed.Checkout(), "examples", name) }

func isBlank(t *testing.T, d *testbed.Disk) bool {
	t.Helper()
	return len(bytes.Trim(read(t, d.Path), "\x00")) == 0
}

func formatted(t *testing.T) *testbed.Disk {
	t.Helper()
	d := testbed.NewDisk(t, diskBytes)
	testbed.Command(t, "mkfs.ext4", "-q", "-L", "photos", d.Path)
	return d
}

func describe(b *berthnode.Berth, d *testbed.Disk) model.Disk {
	return berthnode.Items[model.Disk](b, "disks", d.Path)[0]
}

// startAgent runs berth agent on a kubelet directory of the test's own.
func startAgent(b *berthnode.Berth, kubeletDir string, args ...string) *berthnode.Berth {
	return b.StartDaemon(append([]string{"agent", "--kubelet-dir", kubeletDir}, args...)...)
}

func contains(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is missing from:\n%s", part, text)
		}
	}
}

// ends checks a command's status, and what it told the user.
func ends(t *testing.T, result berthnode.Result, status int, parts ...string) {
	t.Helper()
	if result.Status != status {
		t.Errorf("exit status %d, want %d:\n%s%s", result.Status, status, result.Stdout, result.Stderr)
	}
	contains(t, result.Stderr, parts...)
}

func awaitText(t *testing.T, text func() string, part string) (found string) {
	t.Helper()
	testbed.Eventually(t, func() error {
		if found = text(); !strings.Contains(found, part) {
			return fmt.Errorf("%q is missing from:\n%s", part, found)
		}
		return nil
	})
	return found
}
