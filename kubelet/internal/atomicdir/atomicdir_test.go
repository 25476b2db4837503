package atomicdir_test

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"berth.io/berth/kubelet/internal/atomicdir"
)

// write gives each file its own name as content, and returns the version that holds them.
func write(t *testing.T, dir string, paths ...string) (string, error) {
	t.Helper()
	files := map[string]atomicdir.File{}
	for _, path := range paths {
		files[path] = atomicdir.File{Data: []byte(path), Mode: 0o644}
	}
	if err := atomicdir.Write(dir, files, nil); err != nil {
		return "", err
	}
	return os.Readlink(dir + "/..data")
}

func expect(t *testing.T, dir string, paths ...string) {
	t.Helper()
	for _, path := range paths {
		if data, err := os.ReadFile(filepath.Join(dir, path)); string(data) != path {
			t.Errorf("%s holds %q, %v", path, data, err)
		}
	}
}

func TestOnlyAChangeMakesANewVersion(t *testing.T) {
	dir := t.TempDir()
	first, err1 := write(t, dir, "a", "b/c")
	same, err2 := write(t, dir, "a", "b/c")
	next, err3 := write(t, dir, "b", "d/e")
	if err := errors.Join(err1, err2, err3); err != nil || same != first || next == first {
		t.Fatalf("versions %s, %s and %s: %v", first, same, next, err)
	}
	expect(t, dir, "b", "d/e")
	left, _ := filepath.Glob(dir + "/*")
	if want := []string{dir + "/" + next, dir + "/..data", dir + "/b", dir + "/d"}; !slices.Equal(left, want) {
		t.Errorf("got %q, want %q", left, want)
	}
}

func TestWriteRepairsWhatAPowerCutLeft(t *testing.T) {
	dir := t.TempDir()
	_, err := write(t, dir, "a", "b")
	err = errors.Join(err, os.Truncate(dir+"/a", 0), os.Remove(dir+"/b"), os.Symlink("gone", dir+"/..data_tmp"))
	if _, again := write(t, dir, "a", "b"); err != nil || again != nil {
		t.Fatal(err, again)
	}
	expect(t, dir, "a", "b")
}

func TestFailedWriteKeepsTheLastFiles(t *testing.T) {
	dir := t.TempDir()
	if _, err := write(t, dir, "a"); err != nil {
		t.Fatal(err)
	}
	for _, paths := range [][]string{{"b", "b/c"}, {"b", "../c"}} {
		if _, err := write(t, dir, paths...); err == nil {
			t.Errorf("%q was accepted", paths)
		}
		expect(t, dir, "a")
	}
}
