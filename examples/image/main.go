// Command image writes a container image archive with no engine and no network.
// By default the image is the one that the examples use: this machine's static
// busybox, and bindfs, a FUSE filesystem, with its libraries.
package main

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"path"
	"strings"

	"berth.io/berth/internal/base/command"
	"berth.io/berth/internal/host/imagearchive"
)

func main() {
	name := flag.String("name", "localhost/berth-example:1", "the image's name")
	rootfs := flag.String("rootfs", "", "a tar file to use as the image's files")
	arch := flag.String("arch", "", "the architecture of those files, if it is not this machine's")
	flag.Parse()
	if err := write(context.Background(), *name, *arch, *rootfs); err != nil {
		fmt.Fprintln(os.Stderr, "image:", err)
		os.Exit(1)
	}
}

func write(ctx context.Context, name, arch, rootfs string) error {
	var layer []byte
	var err error
	if rootfs == "" {
		layer, err = exampleLayer(ctx)
	} else {
		layer, err = os.ReadFile(rootfs)
	}
	if err != nil {
		return err
	}
	image := imagearchive.Image{Name: name, Architecture: arch, Cmd: []string{"sh"}, Env: []string{"PATH=/usr/sbin:/usr/bin:/sbin:/bin"}}
	return imagearchive.Write(os.Stdout, image, bytes.NewReader(layer), int64(len(layer)))
}

func exampleLayer(ctx context.Context) ([]byte, error) {
	var layer bytes.Buffer
	files := tar.NewWriter(&layer)
	err := errors.Join(
		files.WriteHeader(&tar.Header{Typeflag: tar.TypeDir, Name: "tmp/", Mode: 0o1777}),
		files.WriteHeader(&tar.Header{Typeflag: tar.TypeDir, Name: "mnt/", Mode: 0o755}),
		imagearchive.AddFile(files, "etc/passwd", 0o644, []byte("root:x:0:0::/:/bin/sh\n")),
		addProgram(ctx, files, "busybox"),
		addProgram(ctx, files, "bindfs"),
	)
	if err != nil {
		return nil, err
	}
	applets, err := command.Run(ctx, "busybox", "--list")
	if err != nil {
		return nil, err
	}
	for applet := range strings.FieldsSeq(string(applets)) {
		if applet == "busybox" {
			continue
		}
		if err := files.WriteHeader(&tar.Header{Typeflag: tar.TypeSymlink, Name: "bin/" + applet, Linkname: "busybox"}); err != nil {
			return nil, err
		}
	}
	err = files.Close()
	return layer.Bytes(), err
}

// addProgram copies a program to /bin, and its libraries to their own paths.
func addProgram(ctx context.Context, files *tar.Writer, name string) error {
	binary, err := command.Find(name)
	if err != nil {
		return err
	}
	if err := addCopy(files, binary, path.Join("bin", name)); err != nil {
		return err
	}
	libraries, _ := command.Run(ctx, "ldd", binary) // ldd fails on a static program.
	for word := range strings.FieldsSeq(string(libraries)) {
		if library, ok := strings.CutPrefix(word, "/"); ok {
			if err := addCopy(files, word, library); err != nil {
				return err
			}
		}
	}
	return nil
}

func addCopy(files *tar.Writer, source, name string) error {
	data, err := os.ReadFile(source)
	if err != nil {
		return err
	}
	return imagearchive.AddFile(files, name, 0o755, data)
}
