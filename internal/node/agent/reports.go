package agent

import (
	"context"
	"errors"

	"berth.io/berth/internal/host/kubeletdir"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/usage"
	"berth.io/berth/internal/node/control"
	"berth.io/berth/internal/storage"
	"berth.io/berth/internal/storage/report"
	"berth.io/berth/podresources"
)

// Volumes lists the volumes of a root by name, with their use, whether or not a daemon has it. It changes nothing.
func Volumes(ctx context.Context, root string) ([]model.Volume, error) {
	view, err := storage.Look(ctx, storage.Config{Root: root})
	if err != nil {
		return nil, err
	}
	return view.Volumes()
}

// Check returns where the ledger of a root and the machine differ, whether or not
// a daemon has the root. It changes nothing.
func Check(ctx context.Context, root string) ([]model.Finding, error) {
	view, err := storage.Look(ctx, storage.Config{Root: root})
	if err != nil {
		return nil, err
	}
	return view.Check(ctx)
}

// Who joins the ledger under config.Root with the kubelet of config.KubeletDir
// and with config.Pods. It needs no agent.
func Who(ctx context.Context, config Config) (control.Holdings, error) {
	view, err := storage.Look(ctx, storage.Config{Root: config.Root})
	if err != nil {
		return control.Holdings{}, err
	}
	return holdings(ctx, view, config)
}

func holdings(ctx context.Context, view *report.View, config Config) (reply control.Holdings, _ error) {
	volumes, err := view.Volumes()
	if err != nil {
		return reply, err
	}
	facts := usage.Facts{Disks: view.Known(), Volumes: volumes}
	if err := findHolders(ctx, config, &facts); err != nil {
		reply.Gap = err.Error()
	}
	reply.Items = facts.Join()
	return reply, nil
}

// findHolders adds to facts as much as it can learn of the pods.
func findHolders(ctx context.Context, config Config, facts *usage.Facts) error {
	var unasked, unlisted error
	facts.Resources, unasked = podresources.NewClient(kubeletdir.Dir(config.KubeletDir).PodResourcesSocket()).List(ctx)
	if config.Pods != nil {
		facts.Pods, unlisted = config.Pods(ctx)
	}
	return errors.Join(unasked, unlisted)
}
