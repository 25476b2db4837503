package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/internal/node/agent"
	"berth.io/berth/internal/node/control"
	"berth.io/berth/internal/storage"
)

func (a *app) moveLocally(ctx context.Context, o moveOptions) error {
	switch {
	case o.spec.Node != "":
		return badInput("--to needs --cluster or --kubeconfig; on one machine, a volume moves to another --pool")
	case o.spec.Force:
		return badInput("--force needs --cluster or --kubeconfig; on one machine, berth starts every pod that it has stopped again")
	}
	request := control.MoveRequest{
		Namespace: cmp.Or(o.spec.ClaimNamespace, metav1.NamespaceDefault), Claim: o.spec.ClaimName, Volume: o.spec.Volume,
		Pool: o.spec.Pool, BytesPerSecond: o.spec.BytesPerSecond, DryRun: o.dryRun, Cancel: o.spec.Cancelled,
	}
	bar := a.newProgressBar()
	defer bar.end()
	err := agent.Move(ctx, storage.Config{Root: a.root, Log: a.progressLog()}, request, a.showMove(bar))
	switch {
	case err == nil || ctx.Err() == nil || o.dryRun:
		return err
	case request.Cancel:
		return errors.New("interrupted; the move may be cancelled all the same")
	}
	return errors.New("interrupted; a move that has begun goes on whenever berth runs: run this command again to follow it, or with --cancel")
}

func (a *app) showMove(bar *progressBar) func(control.MoveEvent) {
	return func(e control.MoveEvent) {
		if e.Doing != "" {
			bar.show(e.Doing, e.DoneBytes, e.TotalBytes)
			return
		}
		if bar.end(); e.Note != "" {
			a.notify(e.Note)
		} else {
			fmt.Fprintln(a.stdout, printable(e.Outcome))
		}
	}
}
