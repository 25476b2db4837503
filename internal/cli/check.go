package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/cluster/admin"
	"berth.io/berth/internal/driver/csi"
	"berth.io/berth/internal/host/kubeletdir"
	"berth.io/berth/internal/host/teardown"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/node/agent"
	"berth.io/berth/internal/node/control"
	"berth.io/berth/internal/node/supervisor"
	"berth.io/berth/internal/standalone"
	"berth.io/berth/internal/standalone/routes"
	"berth.io/berth/internal/standalone/store"
)

func (a *app) checkCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "check",
		Short: "Compare the ledger with the machine, and repair it",
		Long: `Compare the ledger with the machine and with the stored objects, and exit with 1 if
they differ. It needs no running node. In a cluster, compare what the agents report
with the Volumes and PersistentVolumes.

Only --repair changes anything. It rebuilds a lost or corrupt ledger from the disks,
saves what is sound of a damaged object store, and keeps the damaged files. In a
cluster it also makes lost Volumes and PersistentVolumes again, as Retain. It deletes
no data, and says what it did.`,
		Args: cobra.NoArgs,
	}
	output := outputFlag(cmd)
	repair := cmd.Flags().Bool("repair", false, "rebuild what is lost")
	var machine standalone.Machine
	cmd.Flags().StringVar(&machine.Name, "node-name", "", "for --repair, the `name` that the node runs under (default: the host name)")
	cmd.Flags().StringToStringVar(&machine.Labels, "node-labels", nil, "for --repair, the labels that it runs with, as `key=value,...`")
	files := &nodeFiles{app: a}
	cmd.Flags().StringVar(&files.flagDir, "kubelet-dir", "", "the `directory` of berth's kubelet, whose files are checked too (default: kubelet under the root)")
	cmd.RunE = func(cmd *cobra.Command, _ []string) (err error) {
		var result Checkup
		if *repair {
			result.Repaired, err = a.repairRoot(cmd.Context(), machine)
		}
		if err == nil {
			err = files.checkUp(cmd.Context(), &result, *repair)
		}
		if err == nil {
			var findings []model.Finding
			findings, err = a.checkRoot(cmd.Context())
			result.Items = append(findings, result.Items...)
		}
		return a.printCheckup(*output, result, "The ledger and the machine agree.", err)
	}
	a.orOnCluster(cmd, func(ctx context.Context, client *kube.Client, _ string, _ []string) error {
		found, err := admin.Check(ctx, client, *repair)
		return a.printCheckup(*output, Checkup{found.Findings, found.Repairs}, "The nodes and the cluster's objects agree.", err)
	}, "node-name", "node-labels", "kubelet-dir")
	return cmd
}

func (a *app) checkRoot(ctx context.Context) ([]model.Finding, error) {
	findings, err := agent.Check(ctx, a.root)
	if err != nil {
		return nil, err
	}
	volumes, err := agent.Volumes(ctx, a.root)
	if err != nil {
		return nil, err
	}
	stored, err := standalone.Check(a.root, volumes)
	return append(findings, stored...), err
}

// repairRoot repairs the ledger of this machine.
func (a *app) repairRoot(ctx context.Context, machine standalone.Machine) (repairs []model.Repair, err error) {
	if _, err := os.Stat(a.root); err != nil {
		return nil, badInput("there is no root to repair: %w", err)
	}
	if err := checkLabels(machine.Labels); err != nil {
		return nil, err
	}
	machine.Root = a.root
	if machine.Name, err = nodeName(machine.Name); err != nil {
		return nil, err
	}
	repairs, err = machine.Repair(ctx, a.progressLog())
	if errors.Is(err, durable.ErrLocked) {
		err = fmt.Errorf("a berth runs on %s: stop it first, or in a cluster run kubectl berth check --repair", a.root)
	}
	return repairs, err
}

// Checkup is what berth check prints as JSON or YAML.
type Checkup struct {
	Items    []model.Finding `json:"items"`
	Repaired []model.Repair  `json:"repaired,omitempty"`
}

// printCheckup says what was repaired and what is still wrong. It says the first
// even if the check then failed, and passes that failure on.
func (a *app) printCheckup(output format, result Checkup, sound string, failure error) (err error) {
	switch {
	case failure != nil && len(result.Repaired) == 0:
		return failure
	case !output.isTable():
		result.Items = append([]model.Finding{}, result.Items...)
		err = encode(a.stdout, output, result)
	default:
		for _, repair := range result.Repaired {
			fmt.Fprintln(a.stdout, printable(repair.Subject+": "+repair.Done))
		}
		type c = column[model.Finding]
		if len(result.Items) > 0 {
			err = list(a.stdout, output, result.Items,
				c{title: "SUBJECT", cell: func(f model.Finding) string { return f.Subject }},
				c{title: "PROBLEM", cell: func(f model.Finding) string { return f.Problem }},
			)
		} else if failure == nil {
			fmt.Fprintln(a.stdout, sound)
		}
	}
	if err = errors.Join(failure, err); err == nil && len(result.Items) > 0 {
		return exitStatus(exitFailed)
	}
	return err
}

// leftovers reports the teardowns that a running node cannot finish, or the mounts that a stopped one has left.
func (n *nodeFiles) leftovers(ctx context.Context) (findings []model.Finding) {
	state, _ := routes.State.Call(ctx, n.app.root, control.Nothing{}) // With no node there are no pods.
	for _, pod := range slices.Concat(state.Leaving, store.List[*corev1.Pod](state.Objects.Objects())) {
		if podspec.BlocksTeardown(pod.Status.Reason) {
			findings = append(findings, model.Finding{Subject: "pod " + pod.Namespace + "/" + pod.Name, Problem: "its teardown is held up: " + pod.Status.Message})
		}
	}
	for _, path := range n.abandonedMounts(ctx) {
		findings = append(findings, model.Finding{Subject: "mount " + path, Problem: "no node or container uses it any longer; --repair unmounts it"})
	}
	return findings
}

func (n *nodeFiles) abandonedMounts(ctx context.Context) []string {
	if socket.Live(ctx, kubeletdir.Dir(n.kubeletDir()).DevicePluginSocket()) || socket.Live(ctx, csi.Socket(n.kubeletDir())) {
		return nil
	}
	paths, _ := teardown.Abandoned(n.kubeletDir()) // Without a mount table, the check of the volumes fails.
	return paths
}

// unmountAbandoned removes the mounts that leftovers reports.
func (n *nodeFiles) unmountAbandoned(ctx context.Context) (repairs []model.Repair, _ error) {
	paths := n.abandonedMounts(ctx)
	if len(paths) == 0 {
		return nil, nil
	}
	if err := supervisor.DetachAll(n.kubeletDir()); err != nil {
		return nil, fmt.Errorf("unmount what a node has left: %w", err)
	}
	for _, path := range paths {
		repairs = append(repairs, model.Repair{Subject: "mount " + path, Done: "unmounted"})
	}
	return repairs, nil
}
