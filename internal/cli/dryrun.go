package cli

import (
	"context"
	"errors"
	"fmt"
	"io/fs"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/node/control"
	"berth.io/berth/internal/standalone"
	"berth.io/berth/internal/standalone/routes"
	"berth.io/berth/internal/standalone/store"
)

func (a *app) dryRun(ctx context.Context, machine standalone.Machine, set *manifest.Set, output format) error {
	volumes, err := rehearse(ctx, machine, set)
	if err != nil {
		return err
	}
	if !output.isTable() {
		return list(a.stdout, output, store.ItemsOf(set))
	}
	for _, key := range store.ItemsOf(set).Keys() {
		fmt.Fprintln(a.stdout, key, "is valid")
	}
	for _, v := range volumes {
		fmt.Fprintf(a.stdout, "claim %s/%s would get %s of pool %q\n", v.ClaimNamespace, v.ClaimName, units.Bytes(v.SizeBytes), v.Pool)
	}
	return nil
}

// rehearse validates and places what berth run would run, and changes nothing.
func rehearse(ctx context.Context, machine standalone.Machine, set *manifest.Set) ([]placement.Volume, error) {
	stored, err := storedObjects(ctx, machine.Root)
	if err != nil && !errors.Is(err, fs.ErrPermission) {
		return nil, err
	}
	stored.Delete(standalone.Running(stored).Keys()...)
	if err := machine.Validate(set, stored); err != nil {
		return nil, err
	}
	return machine.Place(ctx, set, stored)
}

// storedObjects asks the node of a root, or else reads its store.
func storedObjects(ctx context.Context, root string) (store.Objects, error) {
	state, err := routes.State.Call(ctx, root, control.Nothing{})
	if errors.Is(err, control.ErrNotRunning) {
		return standalone.Stored(root)
	}
	return state.Objects.Objects(), err
}
