package cli

import (
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"berth.io/berth/internal/agent"
	"berth.io/berth/internal/durable"
	"berth.io/berth/internal/kubeletdir"
)

func (a *app) agentCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "agent",
		Short: "Offer this machine's disks and devices to a kubelet",
		Long: `Offer /dev/fuse, devices and Pools to the kubelet of this machine, until stopped.
It waits for a kubelet that is not there yet, and registers again when one restarts.
Pods keep what they hold while it is down.`,
		Example: `  berth agent --device '{"name": "kvm", "groups": [{"count": 100, "paths": [{"path": "/dev/kvm"}]}]}'`,
		Args:    cobra.NoArgs,
	}
	var config agent.Config
	flags := cmd.Flags()
	flags.StringVar(&config.KubeletDir, "kubelet-dir", string(kubeletdir.Stock), "the kubelet's `directory`")
	flags.StringVar(&config.PluginDir, "plugin-directory", "", "the `directory` of device plugins' sockets (default: device-plugins in the kubelet's)")
	flags.StringVar(&config.NodeID, "node-name", "", "the node's `name` (default: the host name)")
	deviceFlags(cmd, &config)
	listenFlag(cmd, &config)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if err := a.completeAgent(&config); err != nil {
			return err
		}
		err := runAgent(cmd.Context(), config)
		if errors.Is(err, durable.ErrLocked) {
			return fmt.Errorf("%w: another berth runs there; stop it, or use another --root", err)
		}
		return err
	}
	return cmd
}

// completeAgent checks what the flags read, and fills in the rest.
func (a *app) completeAgent(config *agent.Config) (err error) {
	config.Root, config.Log = a.root, a.daemonLog()
	if config.NodeID, err = nodeName(config.NodeID); err != nil {
		return err
	}
	if config.KubeletDir == "" {
		return badInput("--kubelet-dir cannot be empty")
	}
	return checkDeviceFlags(*config)
}

// runAgent runs an agent that has no API server.
func runAgent(ctx context.Context, config agent.Config) error {
	running, err := agent.Open(ctx, config)
	if err != nil {
		return err
	}
	config.Log.Info("the agent is ready", "name", config.NodeID, "root", config.Root, "kubelet", config.KubeletDir)
	return errors.Join(running.Run(ctx), running.Close())
}
