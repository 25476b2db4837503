package cri

import (
	"context"
	"errors"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// Image is an image that the runtime holds.
type Image struct {
	id       string
	uid      *int64
	username string
}

// FindImage looks for an image without pulling it.
func (r *Runtime) FindImage(ctx context.Context, name string) (image Image, found bool, err error) {
	reply, err := call(ctx, r.images.ImageStatus, &runtimeapi.ImageStatusRequest{Image: &runtimeapi.ImageSpec{Image: name}})
	if err != nil || reply.Image == nil {
		return Image{}, false, err
	}
	image = Image{id: reply.Image.Id, username: reply.Image.Username}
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
