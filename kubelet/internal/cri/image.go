package cri

import (
	"context"
	"errors"
	"fmt"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// Image is an image that the runtime holds.
type Image struct {
	// ID is that by which the runtime lists the image.
	ID       string
	uid      *int64
	username string
}

// FindImage looks for an image without pulling it.
func (r *Runtime) FindImage(ctx context.Context, name string) (image Image, found bool, err error) {
	reply, err := call(ctx, r.images.ImageStatus, &runtimeapi.ImageStatusRequest{Image: &runtimeapi.ImageSpec{Image: name}})
	if err != nil || reply.Image == nil {
		return Image{}, false, err
	}
	image = Image{ID: reply.Image.Id, username: reply.Image.Username}
	if reply.Image.Uid != nil {
		image.uid = &reply.Image.Uid.Value
	}
	return image, true, nil
}

// PullImage pulls with the credentials, which may be nil. It takes as long as ctx allows.
func (r *Runtime) PullImage(ctx context.Context, name string, auth *runtimeapi.AuthConfig) (Image, error) {
	reply, err := r.images.PullImage(ctx, &runtimeapi.PullImageRequest{Image: &runtimeapi.ImageSpec{Image: name}, Auth: auth})
	if err != nil {
		return Image{}, plain(err)
	}
	image, found, err := r.FindImage(ctx, reply.ImageRef)
	if err == nil && !found {
		err = errors.New("the image was removed right after its pull")
	}
	return image, err
}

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
	containers, err := r.containers(ctx, nil)
	for _, c := range containers {
		images = append(images, c.ImageId, c.ImageRef, c.Image.GetImage())
	}
	return images, err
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
