package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"

	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/host/containerd"
	"berth.io/berth/internal/host/kubeletdir"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/node/supervisor"
	"berth.io/berth/kubelet"
)

// nodeFiles is the part of berth check that covers the files of the kubelet and of containerd.
type nodeFiles struct {
	app     *app
	flagDir string
}

func (n *nodeFiles) kubeletDir() string {
	return cmp.Or(n.flagDir, filepath.Join(n.app.root, "kubelet"))
}

// checkUp adds to result.
func (n *nodeFiles) checkUp(ctx context.Context, result *Checkup, repair bool) (err error) {
	if repair {
		repairs, err := n.repair(ctx)
		if result.Repaired = append(result.Repaired, repairs...); err != nil {
			return err
		}
	}
	result.Items, err = n.check()
	result.Items = append(result.Items, n.leftovers(ctx)...)
	return err
}

func (n *nodeFiles) check() (findings []model.Finding, err error) {
	add := func(path, text string) {
		findings = append(findings, model.Finding{Subject: "file " + path, Problem: text + "; with the node ended, run berth check --repair"})
	}
	for _, file := range kubelet.CheckFiles(n.kubeletDir()) {
		add(file.Path, file.Text)
	}
	damaged, err := containerd.Check(supervisor.RuntimeDir(n.app.root))
	for _, file := range damaged {
		add(file.Path, file.Text)
	}
	return findings, err
}

// repair follows that of the ledger, which has shown that no berth runs on the root.
func (n *nodeFiles) repair(ctx context.Context) (repairs []model.Repair, err error) {
	dir := n.kubeletDir()
	if socket.Live(ctx, kubeletdir.Dir(dir).DevicePluginSocket()) {
		return nil, fmt.Errorf("a kubelet serves %s: stop it first", dir)
	}
	if repairs, err = n.unmountAbandoned(ctx); err != nil {
		return nil, err
	}
	files, err := kubelet.RepairFiles(dir)
	for _, file := range files {
		repairs = append(repairs, model.Repair{Subject: "file " + file.Path, Done: file.Text})
	}
	runtime, failure := containerd.Repair(ctx, containerd.Config{Dir: supervisor.RuntimeDir(n.app.root), Log: n.app.progressLog()})
	for _, file := range runtime {
		repairs = append(repairs, model.Repair{Subject: "file " + file.Path, Done: file.Text})
	}
	if failure == nil && len(runtime) > 0 { // The containers that it stopped have left their volumes mounted.
		var unmounted []model.Repair
		unmounted, failure = n.unmountAbandoned(ctx)
		repairs = append(repairs, unmounted...)
	}
	return repairs, errors.Join(err, failure)
}
