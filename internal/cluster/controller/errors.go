package controller

import (
	"errors"
	"net/url"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
)

// unavailable marks a failure of the API server as one after which a write may
// yet have happened, so that the provisioner keeps trying.
func unavailable(err error) error {
	_, refused := errors.AsType[*apierrors.StatusError](err)
	_, unreached := errors.AsType[*url.Error](err)
	if refused || unreached {
		return status.Errorf(codes.Unavailable, "the API server: %v", err)
	}
	return err
}
