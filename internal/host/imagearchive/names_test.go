package imagearchive_test

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"berth.io/berth/internal/host/imagearchive"
)

func TestNamesReadsBothFormats(t *testing.T) {
	var docker, oci bytes.Buffer
	zipped := gzip.NewWriter(&oci)
	files := tar.NewWriter(zipped)
	index := `{"manifests": [{}, {"annotations": {"io.containerd.image.name": "example.com/app:1", "org.opencontainers.image.ref.name": "1"}}]}`
	if err := errors.Join(
		imagearchive.Write(&docker, imagearchive.Image{Name: "example.com/app:1"}, strings.NewReader("layer"), 5),
		imagearchive.AddFile(files, "./index.json", 0o644, []byte(index)), files.Close(), zipped.Close(),
	); err != nil {
		t.Fatal(err)
	}
	for format, archive := range map[string][]byte{"docker": docker.Bytes(), "oci": oci.Bytes()} {
		path := filepath.Join(t.TempDir(), format)
		written := os.WriteFile(path, archive, 0o600)
		if names, err := imagearchive.Names(path); !slices.Equal(names, []string{"example.com/app:1"}) || errors.Join(written, err) != nil {
			t.Errorf("%s has %q: %v", format, names, errors.Join(written, err))
		}
	}
}
