package agent

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"

	"berth.io/berth/internal/driver/fuse"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/host/kubeletdir"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/usage"
	"berth.io/berth/internal/node/control"
	"berth.io/berth/internal/storage"
	"berth.io/berth/internal/storage/report"
	"berth.io/berth/podresources"
)

// An operator's requests go to the agent of a root if one runs, since it has the
// ledger, and a second prober would find its disks busy. Otherwise they are carried out here.

func (a *Agent) routes() http.Handler {
	mux := http.NewServeMux()
	control.Disks.Handle(mux, func(ctx context.Context, query control.DiskQuery) (control.DiskReport, error) {
		return reportDisks(ctx, a.View(), query)
	})
	control.Who.Handle(mux, func(ctx context.Context, _ control.Nothing) (control.Holdings, error) {
		return holdings(ctx, a.View(), a.config, a.fuse)
	})
	control.ConfirmDisk.Handle(mux, func(ctx context.Context, name string) (control.Nothing, error) {
		return control.Nothing{}, classify(a.ConfirmDisk(ctx, name))
	})
	control.WipeDisk.Handle(mux, func(ctx context.Context, name string, progress func(control.WipeProgress)) error {
		return wipe(ctx, a.Engine, name, progress)
	})
	control.Move.Handle(mux, a.operator().move)
	control.SettleCopy.Handle(mux, func(ctx context.Context, request control.CopyRequest) (control.Nothing, error) {
		return control.Nothing{}, a.operator().settle(ctx, request)
	})
	control.Export.Handle(mux, func(ctx context.Context, request control.ExportRequest, to io.WriteCloser) error {
		return export(ctx, a.Engine, request, to)
	})
	control.Import.Handle(mux, a.importOrphan)
	control.DrainDisk.Handle(mux, a.operator().drain)
	control.CancelDrain.Handle(mux, func(ctx context.Context, name string) (control.Nothing, error) {
		return control.Nothing{}, a.operator().cancelDrain(ctx, name)
	})
	control.Jobs.Handle(mux, func(context.Context, control.Nothing) ([]model.Job, error) { return a.Jobs.List(), nil })
	control.CancelJob.Handle(mux, func(ctx context.Context, id string) (control.Nothing, error) {
		return control.Nothing{}, classify(a.cancelJob(ctx, id))
	})
	control.ReserveDevice.Handle(mux, func(ctx context.Context, device control.PodDevice) (control.Nothing, error) {
		return control.Nothing{}, a.Paths.Reserve(ctx, device.Pod, device.Number)
	})
	return mux
}

func classify(err error) error {
	if errors.Is(err, inventory.ErrNotFound) || errors.Is(err, model.ErrNotFound) || errors.Is(err, model.ErrInvalid) {
		return control.BadInput(err)
	}
	return err
}

// Disks answers the query for a root. A root that the caller may not read counts as empty.
func Disks(ctx context.Context, root string, query control.DiskQuery) (control.DiskReport, error) {
	report, err := control.Disks.Call(ctx, root, query)
	if !errors.Is(err, control.ErrNotRunning) && !errors.Is(err, fs.ErrPermission) {
		return report, err
	}
	view, err := storage.LookOrEmpty(ctx, storage.Config{Root: root})
	if err != nil {
		return report, err
	}
	return reportDisks(ctx, view, query)
}

func reportDisks(ctx context.Context, view *report.View, query control.DiskQuery) (report control.DiskReport, err error) {
	if view, err = view.Preview(ctx, query.Pools); err != nil {
		return report, classify(err)
	}
	about := query.Pools
	if len(about) == 0 && len(query.Names) == 0 {
		about = view.Pools()
	}
	var pools []string
	for _, p := range about {
		pools = append(pools, p.Name)
	}
	report.Warnings = view.PoolWarnings(pools...)
	if len(query.Pools) > 0 && len(query.Names) == 0 {
		if query.Names = view.Selected(pools...); len(query.Names) == 0 {
			return report, nil
		}
	}
	report.Disks, err = view.Disks(ctx, query.Names...)
	return report, classify(err)
}

// WipeDisk is storage.Engine's, for the root of config.
func WipeDisk(ctx context.Context, config storage.Config, name string, progress func(control.WipeProgress)) error {
	err := control.WipeDisk.Follow(ctx, config.Root, name, progress)
	return orLocally(ctx, config, err, func(core *storage.Engine) error { return wipe(ctx, core, name, progress) })
}

func wipe(ctx context.Context, core *storage.Engine, name string, progress func(control.WipeProgress)) error {
	return core.Disks.Wipes.Request(ctx, name, func(wiped, size int64) { progress(control.WipeProgress{WipedBytes: wiped, SizeBytes: size}) })
}

// ConfirmDisk is storage.Engine's, for the root of config.
func ConfirmDisk(ctx context.Context, config storage.Config, name string) error {
	_, err := control.ConfirmDisk.Call(ctx, config.Root, name)
	return orLocally(ctx, config, err, func(core *storage.Engine) error { return classify(core.ConfirmDisk(ctx, name)) })
}

// orLocally returns the agent's answer to a request. If no agent runs, it opens the storage and calls do.
func orLocally(ctx context.Context, config storage.Config, answer error, do func(*storage.Engine) error) error {
	if !errors.Is(answer, control.ErrNotRunning) {
		return answer
	}
	core, err := storage.Open(ctx, config)
	if err != nil {
		return fmt.Errorf("no agent answers, and the ledger cannot be opened: %w", err)
	}
	return errors.Join(do(core), core.Close())
}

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
	helper, err := newFuse(config)
	if err != nil {
		return control.Holdings{}, err
	}
	return holdings(ctx, view, config, helper)
}

func holdings(ctx context.Context, view *report.View, config Config, helper *fuse.Service) (reply control.Holdings, _ error) {
	volumes, err := view.Volumes()
	if err != nil {
		return reply, err
	}
	facts := usage.Facts{Disks: view.Known(), Volumes: volumes}
	if err := errors.Join(findHolders(ctx, config, &facts), findMounts(ctx, config, helper, &facts)); err != nil {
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
