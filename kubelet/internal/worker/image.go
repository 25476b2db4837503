package worker

import (
	"context"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"berth.io/berth/kubelet/internal/cri"
	"berth.io/berth/kubelet/internal/keyring"
	"berth.io/berth/kubelet/internal/lifecycle"
)

// pullFailure is the last failed pull of an image.
type pullFailure struct {
	at      time.Time
	backOff lifecycle.BackOff
	err     error
}

// image returns the container's image, pulling it as its policy says.
func (w *Worker) image(ctx context.Context, c *corev1.Container, state lifecycle.State) (cri.Image, error) {
	image, found, err := w.node.Runtime.FindImage(ctx, c.Image)
	switch {
	case err != nil:
		return image, because("ImageInspectError", fmt.Errorf("image %q: %w", c.Image, err))
	case found && c.ImagePullPolicy != corev1.PullAlways:
		return image, nil
	case c.ImagePullPolicy == corev1.PullNever:
		return image, because("ErrImageNeverPull", fmt.Errorf("image %q is not on the node, and imagePullPolicy is Never", c.Image))
	}
	last := w.pulls[c.Image]
	if last.backOff.Holds(last.at, time.Now()) {
		return image, because("ImagePullBackOff", last.err)
	}
	if err := w.report(ctx, state); err != nil {
		return image, err
	}
	if image, err = w.pull(ctx, c.Image); err == nil {
		delete(w.pulls, c.Image)
		return image, nil
	}
	err = fmt.Errorf("pull image %q: %w", c.Image, err)
	if found {
		err = fmt.Errorf("%w; to use the copy on the node, set imagePullPolicy: IfNotPresent", err)
	}
	w.pulls[c.Image] = pullFailure{time.Now(), last.backOff.Longer(), err}
	return image, because("ErrImagePull", err)
}

func (w *Worker) pull(ctx context.Context, name string) (cri.Image, error) {
	var secrets []*corev1.Secret
	for _, reference := range w.pod.Spec.ImagePullSecrets {
		secret, err := w.node.Cluster.Secret(ctx, w.pod.Namespace, reference.Name)
		if err == nil {
			secrets = append(secrets, secret)
		} else if !apierrors.IsNotFound(err) {
			return cri.Image{}, err
		}
	}
	credentials, err := keyring.Lookup(name, secrets)
	if err != nil {
		return cri.Image{}, err
	}
	w.note("Pulling", "pulling image "+name)
	var image cri.Image
	err = w.node.Images.Pull(ctx, func() (_ string, err error) {
		image, err = w.node.Runtime.PullImage(ctx, name, credentials)
		return image.ID(), err
	})
	if err == nil {
		w.note("Pulled", "pulled image "+name)
	}
	return image, err
}
