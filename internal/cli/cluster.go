package cli

import (
	"context"
	"errors"
	"fmt"
	"log/slog"

	"github.com/spf13/cobra"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/klog/v2"

	"berth.io/berth/dra"
	"berth.io/berth/internal/cluster/admin"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/kube"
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
