package deviceplugin

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/driver/device/disks"
	"berth.io/berth/internal/model/poolspec"
	"berth.io/berth/internal/storage"
)

// Ledger decides who owns a node's disks. Its methods are called concurrently.
type Ledger interface {
	// Changed returns a channel that is closed when Offers may next differ.
	Changed() <-chan struct{}
	// Offers lists what each Pool can give by resource limit, with all that it
	// has given that way. A busy device is one that a new pod would have to wait for.
	Offers() (byPool map[string][]*pluginapi.Device, busy sets.Set[string])
	// Reserve withdraws all of the devices from CSI and DRA, or none, and returns
	// for each a host path that never leads to another disk. It erases nothing.
	Reserve(ctx context.Context, pool string, ids []string) (hostPaths []string, err error)
	// Bind makes the pod the devices' only holder, and their paths lead to them.
	// Until ctx ends, it waits for an earlier holder to go and for the Pool's afterUse.
	Bind(ctx context.Context, pod types.UID, pool string, ids []string) error
}

func (o options) storage() (storage.Config, error) {
	dir, err := filepath.Abs(o.pluginDirectory)
	return storage.Config{Root: o.root, KubeletDir: filepath.Dir(dir), PluginDir: dir, Log: o.log}, err
}

// checkPools says why the plugin would have nothing to offer. It writes nothing.
func (o options) checkPools() error {
	config, err := o.storage()
	if err != nil {
		return err
	}
	view, err := storage.Look(context.Background(), config)
	if err != nil {
		return err
	}
	if o.pool == nil {
		if !slices.ContainsFunc(view.Pools(), disks.ViaDevicePlugin) {
			return fmt.Errorf("no Pool under %s has \"via: DevicePlugin\"; apply one, or pass WithPool", o.root)
		}
		return nil
	}
	if problems := poolspec.Validate(o.pool); len(problems) > 0 {
		return fmt.Errorf("invalid Pool %q: %w", o.pool.Name, problems.ToAggregate())
	}
	if !disks.ViaDevicePlugin(*o.pool) {
		return fmt.Errorf("invalid Pool %q: spec.whole.via: must include DevicePlugin", o.pool.Name)
	}
	return nil
}

// openLedger takes charge of the root until release is called, unless a ledger was given.
func (o options) openLedger() (ledger Ledger, release func() error, err error) {
	if o.ledger != nil {
		return o.ledger, func() error { return nil }, nil
	}
	config, err := o.storage()
	if err != nil {
		return nil, nil, err
	}
	core, err := storage.Open(context.Background(), config)
	if err != nil {
		return nil, nil, err
	}
	if o.pool != nil {
		others := slices.DeleteFunc(slices.Clone(core.Pools()), func(p v1alpha1.Pool) bool { return p.Name == o.pool.Name })
		if err := core.SetPools(context.Background(), append(others, *o.pool)); err != nil {
			return nil, nil, errors.Join(err, core.Close())
		}
	}
	stop := async.Start(context.Background(), func(ctx context.Context) {
		if err := core.Run(ctx); err != nil {
			o.log.Error("Disks are no longer followed or released", "error", err)
		}
	})
	return disks.Ledger{Engine: core}, func() error {
		stop()
		return core.Close()
	}, nil
}
