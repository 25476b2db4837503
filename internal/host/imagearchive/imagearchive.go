// Package imagearchive writes one-layer container images in the format of
// "docker save", so that an image can be made with no engine and no network, and
// reads the names in an archive. It never unpacks an image.
package imagearchive

import (
	"archive/tar"
	"bytes"
	"cmp"
	"compress/gzip"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"runtime"
)

// Image describes what an image runs.
type Image struct {
	Name string `json:"-"`
	// Architecture is in Go's words. The default is this program's.
	Architecture string   `json:"-"`
	Entrypoint   []string `json:",omitempty"`
	Cmd          []string `json:",omitempty"`
	Env          []string `json:",omitempty"`
	User         string   `json:",omitempty"`
}

type configuration struct {
	Architecture string `json:"architecture"`
	OS           string `json:"os"`
	Config       Image  `json:"config"`
	RootFS       struct {
		Type    string   `json:"type"`
		DiffIDs []string `json:"diff_ids"`
	} `json:"rootfs"`
}

type manifest struct {
	Config   string
	RepoTags []string
	Layers   []string
}

// Write writes an archive of the image whose files are the tar stream layer,
// of size bytes.
func Write(w io.Writer, image Image, layer io.Reader, size int64) error {
	archive := tar.NewWriter(w)
	if err := archive.WriteHeader(&tar.Header{Name: "layer.tar", Mode: 0o644, Size: size}); err != nil {
		return err
	}
	digest := sha256.New()
	if _, err := io.Copy(io.MultiWriter(archive, digest), layer); err != nil {
		return err
	}
	config := configuration{Architecture: cmp.Or(image.Architecture, runtime.GOARCH), OS: "linux", Config: image}
	config.RootFS.Type = "layers"
	config.RootFS.DiffIDs = []string{fmt.Sprintf("sha256:%x", digest.Sum(nil))}
	if err := addJSON(archive, "config.json", config); err != nil {
		return err
	}
	index := []manifest{{Config: "config.json", RepoTags: []string{image.Name}, Layers: []string{"layer.tar"}}}
	if err := addJSON(archive, "manifest.json", index); err != nil {
		return err
	}
	return archive.Close()
}

func addJSON[T configuration | []manifest](archive *tar.Writer, name string, value T) error {
	data, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return AddFile(archive, name, 0o644, data)
}

// AddFile appends a regular file, owned by root, to a tar stream.
func AddFile(archive *tar.Writer, name string, mode int64, data []byte) error {
	if err := archive.WriteHeader(&tar.Header{Name: name, Mode: mode, Size: int64(len(data))}); err != nil {
		return err
	}
	_, err := archive.Write(data)
	return err
}

// ProgramLayer returns a tar stream that holds only the program at path, under that name.
func ProgramLayer(name, path string) ([]byte, error) {
	program, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	var layer bytes.Buffer
	archive := tar.NewWriter(&layer)
	err = errors.Join(AddFile(archive, name, 0o755, program), archive.Close())
	return layer.Bytes(), err
}

// maxIndexBytes is far more than any archive's list of images.
const maxIndexBytes = 4 << 20

// Names returns the names of the images in an archive in OCI or "docker save" format.
func Names(file string) (names []string, err error) {
	f, err := os.Open(file)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	archive := tar.NewReader(f)
	if unzipped, err := gzip.NewReader(f); err == nil {
		archive = tar.NewReader(unzipped)
	} else if _, err := f.Seek(0, io.SeekStart); err != nil {
		return nil, err
	}
	for {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return names, nil
		}
		var more []string
		if err == nil {
			more, err = namesIn(path.Clean(header.Name), json.NewDecoder(io.LimitReader(archive, maxIndexBytes)))
		}
		if err != nil {
			return nil, fmt.Errorf("read %s: %w", file, err)
		}
		names = append(names, more...)
	}
}

func namesIn(entry string, content *json.Decoder) (names []string, err error) {
	switch entry {
	case "manifest.json":
		var images []manifest
		err = content.Decode(&images)
		for _, image := range images {
			names = append(names, image.RepoTags...)
		}
	case "index.json":
		var index struct {
			Manifests []struct{ Annotations map[string]string }
		}
		err = content.Decode(&index)
		for _, image := range index.Manifests {
			if name := cmp.Or(image.Annotations["io.containerd.image.name"], image.Annotations["org.opencontainers.image.ref.name"]); name != "" {
				names = append(names, name)
			}
		}
	}
	return names, err
}
