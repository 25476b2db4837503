package manifestfile_test

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/host/manifestfile"
	"berth.io/berth/internal/testbed"
)

const configMap = "{apiVersion: v1, kind: ConfigMap, metadata: {name: a}}\n"

func TestADirectoryIsNotReadWhileOneOfItsFilesIsBeingSaved(t *testing.T) {
	dir := t.TempDir()
	file, err := os.Create(filepath.Join(dir, "a.yaml"))
	testbed.Check(t, err)
	if _, err := manifestfile.ReadWhole(dir); !errors.Is(err, manifestfile.ErrBeingWritten) {
		t.Errorf("a file that is open and still empty gave %v", err)
	}
	_, err = file.WriteString(configMap)
	testbed.Check(t, err, file.Close())
	set, err := manifestfile.ReadWhole(dir)
	testbed.Check(t, err)
	testbed.WantEqual(t, "the documents", len(set.Documents), 1)
}

func TestABrokenLinkIsAnErrorAndWhatIsNoManifestIsLeftOut(t *testing.T) {
	dir := t.TempDir()
	for _, name := range []string{"a.YML", ".a.yaml", "a.yaml~"} {
		testbed.Check(t, os.WriteFile(filepath.Join(dir, name), []byte(configMap), 0o600))
	}
	testbed.Check(t, os.Mkdir(dir+"/sub.yaml", 0o700), unix.Mkfifo(dir+"/pipe.yaml", 0o600), os.Symlink("gone", dir+"/link.json"))
	paths, err := manifestfile.List(dir)
	testbed.Check(t, err)
	testbed.WantEqual(t, "the files", paths, []string{dir + "/a.YML", dir + "/link.json"})
	_, err = manifestfile.ReadWhole(dir)
	testbed.WantError(t, err, "link.json")
}
