package joined

import (
	"archive/tar"
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"

	"berth.io/berth/internal/host/imagearchive"
)

// Image returns the path of an archive whose one image runs the program in a directory, under that directory's name.
func Image(t testing.TB, name, dir string) string {
	t.Helper()
	file := filepath.Base(dir)
	program := filepath.Join(t.TempDir(), file)
	Build(t, dir, program)
	binary, err := os.ReadFile(program)
	must(t, err)
	var layer, archive bytes.Buffer
	files := tar.NewWriter(&layer)
	must(t, imagearchive.AddFile(files, file, 0o755, binary))
	must(t, files.Close())
	must(t, imagearchive.Write(&archive, imagearchive.Image{Name: name, Entrypoint: []string{"/" + file}}, &layer, int64(layer.Len())))
	must(t, os.WriteFile(program+".tar", archive.Bytes(), 0o600))
	return program + ".tar"
}

// Build compiles a static program. Its directory is in this module or the root one.
func Build(t testing.TB, dir, program string, flags ...string) {
	t.Helper()
	cmd := exec.Command("go", slices.Concat([]string{"build", "-C", dir, "-ldflags=-s", "-o", program}, flags)...)
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0")
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("go build %s: %v\n%s", dir, err, out)
	}
}
