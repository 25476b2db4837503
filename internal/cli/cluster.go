package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/klog/v2"

	"berth.io/berth/dra"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/cluster/admin"
	"berth.io/berth/internal/cluster/inspect"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/node/control"
)

// clusterAccess is what the flags say about reaching a cluster.
type clusterAccess struct {
	kubeconfig, context string
	asked               bool
}

// kubeconfigFlag is all that a daemon needs to reach a cluster.
func kubeconfigFlag(cmd *cobra.Command) *clusterAccess {
	access := &clusterAccess{}
	cmd.Flags().StringVar(&access.kubeconfig, "kubeconfig", "", "use the cluster of this `file` (default: kubectl's, or else the pod's)")
	return access
}

// accessFlags adds the flags of a command that only works on a cluster.
func accessFlags(cmd *cobra.Command) *clusterAccess {
	access := kubeconfigFlag(cmd)
	cmd.Flags().StringVar(&access.context, "context", "", "use the kubeconfig's context of this `name`")
	return access
}

// clusterFlags adds the flags of a command that works on this machine unless it is told otherwise.
func clusterFlags(cmd *cobra.Command) *clusterAccess {
	access := accessFlags(cmd)
	cmd.Flags().BoolVar(&access.asked, "cluster", false, "work with a cluster; implied by --kubeconfig, --context and kubectl berth")
	return access
}

func (c *clusterAccess) wanted(cmd *cobra.Command) bool {
	_, plugin := cmd.Root().Annotations[cobra.CommandDisplayNameAnnotation]
	return plugin || c.asked || c.kubeconfig != "" || c.context != ""
}

// connect returns a client, and the namespace that its configuration names.
func (c *clusterAccess) connect(log *slog.Logger) (*kube.Client, string, error) {
	klog.SetSlogLogger(log)
	config, namespace, err := kube.Load(c.kubeconfig, c.context)
	if err != nil {
		return nil, "", control.BadInput(err)
	}
	client, err := kube.New(config)
	return client, namespace, control.BadInput(err)
}

func (c *clusterAccess) devices(log *slog.Logger) (*dra.Controller, error) {
	return dra.New(c.kubeconfig, dra.WithContext(c.context), dra.WithLogger(log))
}

// clusterRun is the body of a command that works on a cluster.
type clusterRun func(ctx context.Context, client *kube.Client, namespace string, args []string) error

func (a *app) onCluster(access *clusterAccess, run clusterRun) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		client, namespace, err := access.connect(a.progressLog())
		if err == nil {
			err = run(cmd.Context(), client, namespace, args)
		}
		if apierrors.IsNotFound(err) || errors.Is(err, inventory.ErrNotFound) || errors.Is(err, admin.ErrUnknownNode) {
			return control.BadInput(err)
		}
		return err
	}
}

// orOnCluster makes a command for this machine do run when a cluster is wanted.
// The named flags then make no sense, and are refused.
func (a *app) orOnCluster(cmd *cobra.Command, run clusterRun, localFlags ...string) *clusterAccess {
	access, local := clusterFlags(cmd), cmd.RunE
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if !access.wanted(cmd) {
			if node := cmd.Flags().Lookup("node"); node != nil && node.Changed {
				return badInput("--node needs --cluster or --kubeconfig")
			}
			err := local(cmd, args)
			if errors.Is(err, control.ErrNotRunning) {
				return fmt.Errorf("%w; for a cluster, add --cluster", err)
			}
			return err
		}
		if err := refuseInCluster(cmd, localFlags...); err != nil {
			return err
		}
		return a.onCluster(access, run)(cmd, args)
	}
	return access
}

func refuseInCluster(cmd *cobra.Command, flags ...string) error {
	for _, name := range flags {
		if cmd.Flags().Changed(name) {
			return badInput("--%s cannot be used with a cluster", name)
		}
	}
	return nil
}

func nodeFlag(cmd *cobra.Command) *string {
	return cmd.Flags().String("node", "", "in a cluster, look only at the node with this `ID`")
}

func (a *app) disksOfCluster(cmd *cobra.Command, output *format) {
	node := nodeFlag(cmd)
	a.orOnCluster(cmd, func(ctx context.Context, client *kube.Client, _ string, names []string) error {
		disks, err := inspect.Disks(ctx, client, *node, names...)
		if err != nil {
			return err
		}
		type disk = inspect.Disk
		type c = column[disk]
		return list(a.stdout, *output, disks,
			c{title: "NODE", cell: func(d disk) string { return d.Node }},
			c{title: "PATH", cell: func(d disk) string { return d.Path }},
			c{title: "SIZE", cell: func(d disk) string { return units.Bytes(d.SizeBytes) }},
			c{title: "STATE", cell: func(d disk) string { return d.State }},
			c{title: "POOL", cell: func(d disk) string { return d.Pool }},
			c{title: "ID", cell: func(d disk) string { return d.ID }},
			c{title: "TYPE", cell: func(d disk) string { return string(d.Type) }, wide: true},
			c{title: "MODEL", cell: func(d disk) string { return d.Model }, wide: true},
			c{title: "SERIAL", cell: func(d disk) string { return d.Serial }, wide: true},
			c{title: "REASON", cell: func(d disk) string { return strings.TrimSuffix(d.Reason+"; "+d.Silence, "; ") }},
		)
	}, "filename")
}

func (a *app) volumesOfCluster(cmd *cobra.Command, output *format) {
	node := nodeFlag(cmd)
	a.orOnCluster(cmd, func(ctx context.Context, client *kube.Client, _ string, _ []string) error {
		volumes, err := inspect.Volumes(ctx, client)
		if err != nil {
			return err
		}
		backups, err := client.Backups.List(ctx)
		if err != nil && !apierrors.IsForbidden(err) && !apierrors.IsNotFound(err) {
			return err
		}
		return a.listVolumes(*output, slices.DeleteFunc(withBackups(volumes, backups), func(v model.Volume) bool { return *node != "" && v.Node != *node }), true)
	})
}

func (a *app) whoInCluster(cmd *cobra.Command, output *format, namespace *string) {
	a.orOnCluster(cmd, func(ctx context.Context, client *kube.Client, _ string, _ []string) error {
		holdings, err := inspect.Who(ctx, client)
		if err != nil {
			return err
		}
		type held = inspect.Holding
		type c = column[held]
		return list(a.stdout, *output, slices.DeleteFunc(holdings, func(h held) bool { return *namespace != "" && h.Namespace != *namespace }),
			c{title: "NODE", cell: func(h held) string { return h.Node }},
			c{title: "NAMESPACE", cell: func(h held) string { return h.Namespace }},
			c{title: "POD", cell: func(h held) string { return h.Pod }},
			c{title: "RESOURCE", cell: func(h held) string { return h.Resource }},
			c{title: "HOLDS", cell: func(h held) string { return cmp.Or(h.Path, h.Disk, h.Volume) }},
			c{title: "VOLUME", cell: func(h held) string { return h.Volume }, wide: true},
			c{title: "DISK", cell: func(h held) string { return h.Disk }, wide: true},
		)
	}, "kubelet-dir")
}
