package lvm

import (
	"cmp"
	"context"
	"errors"
)

// activate gives a logical volume its device, also if a reboot has interrupted its move.
func (s *session) activate(ctx context.Context, name string) error {
	thin := s.Volumes[cmp.Or(s.Volumes[name].ThinPool, name)]
	if _, inactive := s.tool.Fill(s.Name, thin.Name); thin.MetadataBytes == 0 || inactive == nil {
		return s.tool.Activate(ctx, s.Name, name)
	}
	// lvm 2.03.31 reads a thin pool's metadata before it has started the move's
	// device, which lies beneath that, and so fails with an I/O error.
	var unwoken error
	if thin.Moving {
		unwoken = s.tool.WakeMove(ctx, thin.Name, s.Move.From)
	}
	err := s.tool.Activate(ctx, s.Name, name)
	// A move that ends while the pool is inactive leaves its parts active, and in the way.
	if err != nil && s.tool.DeactivateParts(ctx, s.Name, thin.Name) == nil {
		err = s.tool.Activate(ctx, s.Name, name)
	}
	if err != nil {
		return errors.Join(unwoken, err)
	}
	return nil
}
