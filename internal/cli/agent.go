package cli

import (
	"context"
	"errors"
	"net"
	"path/filepath"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/driver/device/generic"
	"berth.io/berth/internal/driver/device/server"
	"berth.io/berth/internal/host/kubeletdir"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/node/agent"
	"berth.io/berth/internal/node/control"
	"berth.io/berth/internal/standalone"
	"berth.io/berth/internal/storage/rootdir"
)

func (a *app) agentCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "agent",
		Short: "Offer this machine's disks and devices to a kubelet",
		Long: `Offer /dev/fuse, devices and Pools to the kubelet of this machine, until stopped.
It waits for a kubelet that is not there yet, and registers again when one restarts.
Pods keep what they hold while it is down.

With --cluster or --kubeconfig it takes its Pools and Volumes from the API server,
and reports its disks there.`,
		Example: `  berth agent --device '{"name": "kvm", "groups": [{"count": 100, "paths": [{"path": "/dev/kvm"}]}]}'`,
		Args:    cobra.NoArgs,
	}
	var config agent.Config
	flags := cmd.Flags()
	flags.StringVar(&config.KubeletDir, "kubelet-dir", string(kubeletdir.Stock), "the kubelet's `directory`")
	flags.StringVar(&config.PluginDir, "plugin-directory", "", "the `directory` of device plugins' sockets (default: device-plugins in the kubelet's)")
	flags.StringVar(&config.NodeID, "node-name", "", "the node's `name` (default: the host name)")
	flags.StringVar(&config.DRA.CDIDir, "cdi-dir", "/var/run/cdi", "the `directory` in which the container runtime reads CDI specifications")
	pools := flags.String("pools", "", "keep the Pools of this manifest `file` or directory in force (default: those that were last)")
	labels := flags.StringToString("node-labels", nil, "the labels that the nodeSelectors of --pools match, as `key=value,...`")
	deviceFlags(cmd, &config)
	listenFlag(cmd, &config)
	join := joinFlags(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) (err error) {
		config.Root, config.Log = a.root, a.daemonLog()
		if config.NodeID, err = nodeName(config.NodeID); err != nil {
			return err
		}
		if config.KubeletDir == "" {
			return badInput("--kubelet-dir cannot be empty")
		}
		if err := checkDeviceFlags(config); err != nil {
			return err
		}
		if join.wanted(cmd) {
			config.HostRoot = rootdir.HostRoot
			return join.run(cmd, config)
		}
		return runAgent(cmd.Context(), config, *pools, *labels)
	}
	return cmd
}

// runAgent runs an agent that has no API server.
func runAgent(ctx context.Context, config agent.Config, poolPath string, labels map[string]string) (err error) {
	if err := checkLabels(labels); err != nil {
		return err
	}
	source := agent.PoolFile{Selected: standalone.Machine{Name: config.NodeID, Labels: labels}.Selected, Log: config.Log}
	var pools []v1alpha1.Pool
	if poolPath != "" {
		if source.Path, err = filepath.Abs(poolPath); err != nil {
			return err
		}
		if pools, err = source.Read(); err != nil {
			return err
		}
	}
	running, err := agent.Open(ctx, config)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, running.Close()) }()
	group, ctx := errgroup.WithContext(ctx)
	if poolPath != "" {
		// Before any door opens, so that none offers a disk by the Pools of the last run.
		if err := running.SetPools(ctx, pools); errors.Is(err, model.ErrInvalid) {
			return badInput("%s: %w", poolPath, err)
		} else if err != nil {
			return err
		}
		group.Go(func() error { return source.Follow(ctx, pools, running.SetPools) })
	}
	config.Log.Info("the agent is ready", "name", config.NodeID, "root", config.Root, "kubelet", config.KubeletDir)
	group.Go(func() error { return running.Run(ctx) })
	return group.Wait()
}

const defaultFuse = 5000

// deviceFlags adds the flags of every command that runs an agent.
func deviceFlags(cmd *cobra.Command, config *agent.Config) {
	flags := cmd.Flags()
	flags.IntVar(&config.Fuse, "fuse", defaultFuse, "how many containers may have /dev/fuse at once; 0 offers it to none")
	flags.BoolVar(&config.FuseHelper, "fuse-helper", true, "mount FUSE filesystems for those containers, so that they need no privilege")
	flags.StringVar(&config.Devices.File, "config", "", "offer the devices in this `file`, in generic-device-plugin's format, and follow its edits")
	flags.StringArrayVar(&config.Devices.Devices, "device", nil, "offer the device that this `YAML` or JSON describes; repeatable")
	flags.StringVar(&config.Devices.Domain, "domain", "", "the `domain` of the resources of --config and --device (default: the file's, or "+generic.DefaultDomain+")")
}

// listenFlag adds the flag of every agent that lasts.
func listenFlag(cmd *cobra.Command, config *agent.Config) {
	cmd.Flags().StringVar(&config.Listen, "listen", "", "serve /metrics, /healthz and /readyz at this `host:port` (default: nowhere)")
}

func checkDeviceFlags(config agent.Config) error {
	if config.Fuse < 0 || config.Fuse > server.MaxShares {
		return badInput("--fuse cannot be negative, or above %d", server.MaxShares)
	}
	if config.Listen != "" {
		_, port, err := net.SplitHostPort(config.Listen)
		if err == nil {
			_, err = net.LookupPort("tcp", port)
		}
		if err != nil {
			return badInput("--listen takes host:port or :port: %w", err)
		}
	}
	return control.BadInput(config.Devices.Check())
}
