package cli

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/cluster/inspect"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model/explain"
	"berth.io/berth/internal/node/control"
	"berth.io/berth/internal/standalone"
	"berth.io/berth/internal/standalone/routes"
)

func (a *app) whyCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "why POD",
		Short: "Say why a pod is pending, node by node",
		Long: `Say what storage a pending pod needs, how far each node falls short in bytes and
disks, and what would make space. The nearest misses come first.`,
		Args: cobra.ExactArgs(1),
	}
	output := outputFlag(cmd)
	chosen := cmd.Flags().StringP("namespace", "n", "", "the pod's `namespace` (default: the kubeconfig's, or default)")
	cmd.ValidArgsFunction = a.completePods(chosen)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		report, err := a.whyHere(cmd.Context(), cmp.Or(*chosen, metav1.NamespaceDefault), args[0])
		if err != nil {
			return err
		}
		return a.printReport(*output, report)
	}
	var access *clusterAccess
	access = a.orOnCluster(cmd, func(ctx context.Context, client *kube.Client, namespace string, args []string) error {
		devices, err := access.devices(a.progressLog())
		if err != nil {
			return err
		}
		report, err := inspect.Why(ctx, client, devices, cmp.Or(*chosen, namespace), args[0])
		if err != nil {
			return err
		}
		return a.printReport(*output, report)
	})
	return cmd
}

func (a *app) whyHere(ctx context.Context, namespace, name string) (explain.Report, error) {
	state, err := routes.State.Call(ctx, a.root, control.Nothing{})
	if err != nil {
		return explain.Report{}, err
	}
	pod, err := podOf(state, namespace, name)
	if err != nil {
		return explain.Report{}, control.BadInput(err)
	}
	if pod.Status.Reason == corev1.PodReasonUnschedulable && pod.DeletionTimestamp == nil {
		return standalone.Machine{Root: a.root, Name: state.Name, Labels: state.Labels}.Why(ctx, pod, state.Objects.Objects())
	}
	status, message := describe(pod)
	summary := fmt.Sprintf("%s has been given node %s, and is %s.", pod.Name, state.Name, pod.Status.Phase)
	if pod.DeletionTimestamp != nil {
		summary = fmt.Sprintf("%s is deleted, and has yet to leave node %s.", pod.Name, state.Name)
	}
	if message != "" {
		summary += fmt.Sprintf(" %s: %s", status, message)
	}
	return explain.Report{Summary: summary, Nodes: []explain.Verdict{}}, nil
}

func (a *app) printReport(output format, report explain.Report) error {
	if !output.isTable() {
		return encode(a.stdout, output, report)
	}
	if fmt.Fprintln(a.stdout, printable(report.Summary)); len(report.Nodes) == 0 {
		return nil
	}
	type c = column[explain.Verdict]
	return list(a.stdout, output, report.Nodes,
		c{title: "NODE", cell: func(v explain.Verdict) string { return v.Node }},
		c{title: "FREE", cell: freeBytes},
		c{title: "SHORT BY", cell: explain.Verdict.Shortfall},
		c{title: "NOTE", cell: func(v explain.Verdict) string { return note(v, output == formatWide) }},
	)
}

func freeBytes(v explain.Verdict) string {
	if v.FreeBytes == nil {
		return ""
	}
	return units.Bytes(*v.FreeBytes)
}

// note leaves out a reason that only repeats the other columns.
func note(v explain.Verdict, wide bool) string {
	if v.Reason == "" || !wide && v.MissingBytes > 0 && v.MissingDisks == 0 {
		return strings.Join(v.Notes, "; ")
	}
	return strings.Join(append([]string{v.Reason}, v.Notes...), "; ")
}
