package record_test

import (
	"os"
	"path/filepath"
	"testing"

	"berth.io/berth/internal/driver/fuse/caller"
	"berth.io/berth/internal/driver/fuse/record"
	"berth.io/berth/internal/testbed"
)

func TestAConnectionsNumberBelongsToItsLastMount(t *testing.T) {
	dir := record.Dir(t.TempDir())
	old := record.Mount{Container: caller.Container{Pod: "a", Name: "c", Run: "0"}, Connection: 40}
	other := record.Mount{Container: old.Container, Connection: 140}
	taker := record.Mount{Container: caller.Container{Pod: "ab", Name: "c", Run: "0"}, Connection: 40}
	testbed.Check(t, dir.Save(old), dir.Save(other), dir.Save(taker), os.WriteFile(filepath.Join(string(dir), "a_c_0_9.json"), nil, 0o600))
	testbed.Check(t, dir.Remove(old))
	for pod, want := range map[string]record.Mount{"a": other, "ab": taker} {
		got, err := dir.OfPod(pod)
		testbed.Check(t, err)
		testbed.WantEqual(t, pod, got, []record.Mount{want})
	}
}
