package main

import (
	"archive/tar"
	"errors"
	"io"
	"log"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/registry"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/validate"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// parts returns the paths of an archive to write, an empty tree and a program.
func parts(t *testing.T) (archive, tree, program string) {
	dir := t.TempDir()
	archive, tree, program = filepath.Join(dir, "image.tar"), filepath.Join(dir, "tree.tar"), filepath.Join(dir, "tool")
	check(t, errors.Join(os.WriteFile(tree, make([]byte, 1024), 0o600), os.WriteFile(program, []byte("code"), 0o600)))
	return archive, tree, program
}

func TestAPushedImageIsPulledWithItsPrograms(t *testing.T) {
	server := httptest.NewServer(registry.New(registry.Logger(log.New(io.Discard, "", 0))))
	defer server.Close()
	for _, variable := range []string{"HOME", "DOCKER_CONFIG", "XDG_RUNTIME_DIR", "XDG_CONFIG_HOME"} {
		t.Setenv(variable, t.TempDir()) // It must not find the user's logins.
	}
	t.Setenv("REGISTRY_AUTH_FILE", "")
	archive, tree, program := parts(t)
	pushed := server.Listener.Addr().String() + "/berth:1"
	check(t, build(archive, "localhost/berth:dev", tree, []string{program}))
	check(t, push(t.Context(), archive, pushed))

	tag, err := parseTag(pushed)
	check(t, err)
	image, err := remote.Image(tag)
	check(t, err)
	check(t, validate.Image(image))
	files := mutate.Extract(image)
	defer files.Close()
	if header, err := tar.NewReader(files).Next(); err != nil || header.Name != "usr/bin/tool" || header.Mode != 0o755 || header.Size != 4 {
		t.Errorf("the image holds %+v (%v)", header, err)
	}
}

func TestABadNameOrAMissingPartLeavesNoArchive(t *testing.T) {
	archive, tree, program := parts(t)
	for want, err := range map[string]error{
		`"berth:1" must be REGISTRY/`:         build(archive, "berth:1", tree, []string{program}),
		`"localhost/berth" must be REGISTRY/`: build(archive, "localhost/berth", tree, []string{program}),
		"tree.tar.gone":                       build(archive, "localhost/berth:1", tree+".gone", []string{program}),
		"tool.gone":                           build(archive, "localhost/berth:1", tree, []string{program + ".gone"}),
	} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
	if left, _ := filepath.Glob(archive + "*"); len(left) > 0 {
		t.Errorf("%q is left", left)
	}
}
