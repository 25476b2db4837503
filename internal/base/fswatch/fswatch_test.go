package fswatch_test

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"berth.io/berth/internal/base/fswatch"
	"berth.io/berth/internal/testbed"
)

func TestEachChangeThatCouldAlterTheMatchesIsSeen(t *testing.T) {
	write := func(path string) error { return os.WriteFile(path, []byte("x"), 0o600) }
	for name, c := range map[string]struct {
		glob   string
		change func(dir string) error
	}{
		"a new match":          {"dev/disk*", func(dir string) error { return write(dir + "/dev/disk2") }},
		"an edit":              {"dev/disk*", func(dir string) error { return write(dir + "/dev/disk1") }},
		"a removal":            {"dev/disk*", func(dir string) error { return os.Remove(dir + "/dev/disk1") }},
		"a renamed directory":  {"dev/disk*", func(dir string) error { return os.Rename(dir+"/dev", dir+"/old") }},
		"a new directory":      {"later/*/disk", func(dir string) error { return os.Mkdir(dir+"/later", 0o700) }},
		"a link's target":      {"link", func(dir string) error { return os.Remove(dir + "/dev/disk1") }},
		"a link that loops":    {"loop", func(dir string) error { return os.Remove(dir + "/loop") }},
		"a name like a glob's": {fswatch.Literal("[a]*"), func(dir string) error { return write(dir + "/[a]*") }},
	} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			testbed.Check(t, os.Mkdir(dir+"/dev", 0o700), write(dir+"/dev/disk1"), os.Symlink("dev/disk1", dir+"/link"), os.Symlink("loop", dir+"/loop"))
			w, err := fswatch.New()
			testbed.Check(t, err)
			defer w.Close()
			testbed.Check(t, w.Follow(filepath.Join(fswatch.Literal(dir), c.glob)), c.change(dir))
			select {
			case <-w.Changed():
			case <-time.After(time.Minute):
				t.Error("it was not seen")
			}
		})
	}
}

func TestOtherFilesAndFormerGlobsWakeNobody(t *testing.T) {
	dir := t.TempDir()
	w, err := fswatch.New()
	testbed.Check(t, err)
	defer w.Close()
	testbed.Check(t, w.Follow(dir+"/old"), w.Follow(dir+"/new"), os.WriteFile(dir+"/old", nil, 0o600), os.WriteFile(dir+"/other", nil, 0o600))
	select {
	case <-w.Changed():
		t.Error("a change was reported")
	case <-time.After(50 * time.Millisecond):
	}
}
