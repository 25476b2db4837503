package imagearchive

import (
	"archive/tar"
	"cmp"
	"compress/gzip"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
)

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
