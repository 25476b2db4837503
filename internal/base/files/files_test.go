package files_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"berth.io/berth/internal/base/files"
)

func TestWithinGoesByWholeElements(t *testing.T) {
	for pair, want := range map[[2]string]bool{
		{"/a", "/a"}: true, {"/a/b", "/a"}: true, {"/a/b", "/a/"}: true, {"/a", "/"}: true,
		{"/ab", "/a"}: false, {"/", "/a"}: false,
	} {
		if got := files.Within(pair[0], pair[1]); got != want {
			t.Errorf("%s is within %s: %t", pair[0], pair[1], got)
		}
	}
}

func TestRemoveSkipsWhatIsMissingAndStopsAtWhatStays(t *testing.T) {
	dir := t.TempDir()
	last := filepath.Join(dir, "last")
	if err := os.WriteFile(last, []byte("text\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	if err := files.Remove(filepath.Join(dir, "missing"), dir, last); err == nil || files.Text(last) != "text" {
		t.Errorf("removing a directory that is not empty gave %v, and left %q", err, files.Text(last))
	}
	if err := files.Remove(filepath.Join(dir, "missing"), last, dir); err != nil || files.Exists(dir) {
		t.Errorf("the directory stays: %v", err)
	}
}

func TestReadJSONReturnsNothingOfADamagedFile(t *testing.T) {
	path := filepath.Join(t.TempDir(), "record")
	if err := os.WriteFile(path, []byte(`{"Public": true, "Count": "x"}`), 0o600); err != nil {
		t.Fatal(err)
	}
	type record struct {
		Public bool
		Count  int
	}
	if got, err := files.ReadJSON[record](path); got.Public || err == nil || !strings.Contains(err.Error(), path) {
		t.Errorf("got %+v, %v", got, err)
	}
}
