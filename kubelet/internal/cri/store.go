package cri

import (
	"context"
	"fmt"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// ID returns the id by which the runtime lists the image.
func (i Image) ID() string { return i.id }

// ImageID returns the id of the image that has a name or id, or "" if there is none.
func (r *Runtime) ImageID(ctx context.Context, name string) (string, error) {
	reply, err := call(ctx, r.images.ImageStatus, &runtimeapi.ImageStatusRequest{Image: &runtimeapi.ImageSpec{Image: name}})
	return reply.GetImage().GetId(), err
}

// Images returns every image that the runtime holds.
func (r *Runtime) Images(ctx context.Context) ([]*runtimeapi.Image, error) {
	reply, err := call(ctx, r.images.ListImages, &runtimeapi.ListImagesRequest{})
	if err != nil {
		return nil, fmt.Errorf("list images: %w", err)
	}
	return reply.Images, nil
}

// ContainerImages returns the ids or names of the images of all containers, whoever made them.
func (r *Runtime) ContainerImages(ctx context.Context) (images []string, err error) {
	reply, err := call(ctx, r.runtime.ListContainers, &runtimeapi.ListContainersRequest{})
	if err != nil {
		return nil, fmt.Errorf("list containers: %w", err)
	}
	for _, c := range reply.Containers {
		images = append(images, c.ImageId, c.ImageRef, c.Image.GetImage())
	}
	return images, nil
}

// RemoveImage removes an image under all of its names.
func (r *Runtime) RemoveImage(ctx context.Context, id string) error {
	_, err := change(ctx, r.images.RemoveImage, &runtimeapi.RemoveImageRequest{Image: &runtimeapi.ImageSpec{Image: id}})
	return ignoreGone(err)
}

// ImageDir returns where the runtime keeps images, in its own mount namespace, or "" if it does not say.
func (r *Runtime) ImageDir(ctx context.Context) string {
	reply, _ := call(ctx, r.images.ImageFsInfo, &runtimeapi.ImageFsInfoRequest{})
	for _, fs := range reply.GetImageFilesystems() {
		return fs.FsId.GetMountpoint()
	}
	return ""
}
