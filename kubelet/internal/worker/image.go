package worker

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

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

// image returns the container's image, pulling it as its policy says. A private
// image that the node has is pulled too, unless the pod's credentials have pulled it.
func (w *Worker) image(ctx context.Context, c *corev1.Container, state lifecycle.State) (cri.Image, error) {
	image, found, err := w.node.Runtime.FindImage(ctx, c.Image)
	allowed := false
	if found {
		allowed, err = w.mayUse(ctx, c.Image, image.ID, state)
	}
	switch {
	case err != nil:
		return cri.Image{}, because("ImageInspectError", fmt.Errorf("image %q: %w", c.Image, err))
	case allowed && c.ImagePullPolicy != corev1.PullAlways:
		return image, nil
	case c.ImagePullPolicy == corev1.PullNever:
		// One message for both, so that a pod cannot learn which private images the node has.
		return cri.Image{}, because("ErrImageNeverPull",
			fmt.Errorf("image %q is not on the node, or needs a pull secret that has pulled it before, and imagePullPolicy is Never", c.Image))
	}
	last := w.pulls[c.Image]
	if last.backOff.Holds(last.at, time.Now()) {
		return cri.Image{}, because("ImagePullBackOff", last.err)
	}
	if err := w.report(ctx, state); err != nil {
		return cri.Image{}, err
	}
	if image, err = w.pull(ctx, c.Image, found); err == nil {
		delete(w.pulls, c.Image)
		return image, nil
	}
	err = fmt.Errorf("pull image %q: %w", c.Image, err)
	if allowed {
		err = fmt.Errorf("%w; to use the copy on the node, set imagePullPolicy: IfNotPresent", err)
	}
	w.pulls[c.Image] = pullFailure{time.Now(), last.backOff.Longer(), err}
	return cri.Image{}, because("ErrImagePull", err)
}

// mayUse says whether the pod may have the image with that name and id without a pull.
// A pod keeps an image that it has run, whatever becomes of its secrets or the registry.
func (w *Worker) mayUse(ctx context.Context, name, id string, state lifecycle.State) (bool, error) {
	if public, err := w.node.ImageAccess.Allows(ctx, id, nil); public || err != nil {
		return public, err
	}
	for run := range state.All() {
		if ran, _ := w.node.Runtime.ImageID(ctx, run.ImageID); ran == id { // One that cannot be resolved proves nothing.
			return true, nil
		}
	}
	credentials, _ := w.pullCredentials(ctx, name) // The pull reports a faulty secret.
	return w.node.ImageAccess.Allows(ctx, id, credentials)
}

func (w *Worker) pullCredentials(ctx context.Context, name string) ([]*runtimeapi.AuthConfig, error) {
	var secrets []*corev1.Secret
	for _, reference := range w.pod.Spec.ImagePullSecrets {
		secret, err := w.node.Cluster.Secret(ctx, w.pod.Namespace, reference.Name)
		if err == nil {
			secrets = append(secrets, secret)
		} else if !apierrors.IsNotFound(err) {
			return nil, err
		}
	}
	return keyring.Lookup(name, secrets)
}

// pull tries each of the pod's credentials in turn and then the node's, and returns the first failure.
// It also tries with none if the pod has none, or if the node has the image, which may be public.
func (w *Worker) pull(ctx context.Context, name string, cached bool) (image cri.Image, failure error) {
	own, err := w.pullCredentials(ctx, name)
	if err != nil {
		return image, err
	}
	shared, err := keyring.OfNode(name, w.node.CredentialFiles)
	if err != nil {
		w.node.Log.Warn("passing over the node's registry credentials", "image", name, "error", err)
	}
	credentials := slices.Concat(own, shared)
	if len(own) == 0 || cached {
		credentials = append(credentials, nil)
	}
	w.note("Pulling", "pulling image "+name)
	for i, auth := range credentials {
		owner := auth
		if i >= len(own) {
			owner = nil // What the node can pull, every pod can.
		}
		fetch := func() (_ string, err error) {
			image, err = w.node.Runtime.PullImage(ctx, name, auth)
			return image.ID, err
		}
		err := w.node.Images.Pull(ctx, func() (string, error) {
			err := w.node.ImageAccess.Pull(ctx, name, owner, fetch)
			return image.ID, err
		})
		if err == nil {
			w.note("Pulled", "pulled image "+name)
			return image, nil
		}
		failure = cmp.Or(failure, err)
	}
	return cri.Image{}, failure
}
