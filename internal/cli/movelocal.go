package cli

import (
	"context"
	"errors"
)

func (a *app) moveLocally(context.Context, moveOptions) error { return errors.ErrUnsupported }
