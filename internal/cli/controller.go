package cli

import (
	"cmp"
	"net"
	"net/netip"
	"time"

	"github.com/spf13/cobra"

	"berth.io/berth/internal/cluster/controller"
	"berth.io/berth/internal/cluster/nodesync"
	"berth.io/berth/internal/model/nodecapacity"
	"berth.io/berth/internal/node/agent"
)

func (a *app) controllerCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "controller",
		Short: "Provision a cluster's volumes until stopped",
		Long: `Serve the CSI controller service to Kubernetes' external-provisioner, publish
capacity, allocate the ResourceClaims that no scheduler will, notice silent nodes
and explain pending pods, until stopped. Of several replicas one leads, and the
others keep their provisioners waiting.`,
		Args: cobra.NoArgs,
	}
	var config controller.Config
	access := kubeconfigFlag(cmd)
	installationFlag(cmd, &config.Namespace)
	cmd.Flags().StringVar(&config.Socket, "csi-address", "/run/csi/socket", "serve the provisioner at this `socket`")
	cmd.Flags().StringVar(&config.Listen, "listen", "", "serve /healthz at this `host:port` (default: nowhere)")
	cmd.Flags().StringVar(&config.DrainWebhook, "drain-webhook", "", "serve the chart's webhook, by which kubectl drain moves volumes, at this `host:port` (default: nowhere)")
	cmd.Flags().BoolVar(&config.Capacity, "capacity", true, "publish CSIStorageCapacity; it must match the CSIDriver's storageCapacity")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		config.Log = a.daemonLog()
		client, namespace, err := access.connect(config.Log)
		if err != nil {
			return err
		}
		config.Client, config.Namespace = client, cmp.Or(config.Namespace, namespace)
		if config.Devices, err = access.devices(config.Log); err != nil {
			return err
		}
		return controller.Run(cmd.Context(), config)
	}
	return cmd
}

func installationFlag(cmd *cobra.Command, namespace *string) {
	cmd.Flags().StringVar(namespace, "namespace", "", "the `namespace` in which berth is installed (default: the kubeconfig's or the pod's)")
}

// joining is how berth agent joins a cluster.
type joining struct {
	*clusterAccess
	config nodesync.Config
}

func joinFlags(cmd *cobra.Command) *joining {
	j := &joining{clusterAccess: kubeconfigFlag(cmd)}
	cmd.Flags().BoolVar(&j.asked, "cluster", false, "take Pools and Volumes from a cluster; implied by --kubeconfig")
	installationFlag(cmd, &j.config.Namespace)
	cmd.Flags().DurationVar(&j.config.Silence, "silence", nodecapacity.DefaultSilence, "how long the node may go unheard before it gets no new volumes")
	moveAddressFlag(cmd, &j.config)
	return j
}

func moveAddressFlag(cmd *cobra.Command, config *nodesync.Config) {
	cmd.Flags().StringVar(&config.MoveAddress, "move-address", nodesync.DefaultMoveAddress,
		"in a cluster, receive volumes from other nodes at this `ip:port`; with no IP, at the Node's InternalIP")
}

func checkMoveAddress(address string) error {
	host, port, err := net.SplitHostPort(address)
	if err == nil {
		var parsed netip.AddrPort
		if parsed, err = netip.ParseAddrPort(net.JoinHostPort(cmp.Or(host, "::1"), port)); err == nil && !parsed.Addr().IsUnspecified() {
			return nil
		}
	}
	return badInput("--move-address takes ip:port or :port, with an IP at which other nodes reach this one, and not %q", address)
}

func (j *joining) run(cmd *cobra.Command, config agent.Config) error {
	if err := refuseInCluster(cmd, "pools", "node-labels"); err != nil {
		return err
	}
	if err := checkMoveAddress(j.config.MoveAddress); err != nil {
		return err
	}
	if j.config.Silence < time.Second {
		return badInput("--silence must be at least 1s")
	}
	client, namespace, err := j.connect(config.Log)
	if err != nil {
		return err
	}
	j.config.Client, j.config.Namespace = client, cmp.Or(j.config.Namespace, namespace)
	j.config.NodeName, j.config.Agent = config.NodeID, config
	return nodesync.Run(cmd.Context(), j.config)
}
