package cli

import (
	"context"
	"errors"

	"berth.io/berth/internal/kube"
)

func (a *app) moveInCluster(context.Context, *kube.Client, string, moveOptions) error {
	return errors.ErrUnsupported
}
