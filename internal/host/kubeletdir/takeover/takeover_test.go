package takeover

import (
	"os"
	"path/filepath"
	"testing"

	"berth.io/berth/internal/host/kubeletdir"
	"berth.io/berth/internal/testbed"
)

func TestAnotherKubeletsPodsAreToldFromOursAndCountOnlyWhileTheyRun(t *testing.T) {
	dir := t.TempDir()
	for _, path := range []string{"pods/saved/pod.json", "pods/logged", "pod-logs/logged", "pods/theirs/volumes"} {
		testbed.Check(t, os.MkdirAll(filepath.Join(dir, path), 0o700))
	}
	foreign, err := foreignPods(dir)
	testbed.Check(t, err, Check(t.Context(), kubeletdir.Dir(dir)))
	testbed.WantEqual(t, "the other kubelet's", foreign, map[string]bool{"theirs": true})
}

func TestAMountBelongsToThePodWhoseDirectoryItIsIn(t *testing.T) {
	for path, want := range map[string]string{"/var/lib/kubelet/pods/a/etc-hosts": "a", "/srv/pods/kubelet/pods/b/volumes/x": "b", "/kubelet/pods/c": "", "/": ""} {
		testbed.WantEqual(t, path, podOf(path), want)
	}
}

func TestARefusalNamesAFewPodsAndTheWayOut(t *testing.T) {
	testbed.Check(t, Refusal(nil, "here"))
	err := Refusal([]string{"e", "d", "c", "b", "a"}, "here")
	testbed.WantError(t, err, "running here (a, b, c and 2 more)")
	testbed.WantError(t, err, "drain the node")
}
