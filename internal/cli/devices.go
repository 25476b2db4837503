package cli

import (
	"net"

	"github.com/spf13/cobra"

	"berth.io/berth/internal/driver/device/generic"
	"berth.io/berth/internal/driver/device/server"
	"berth.io/berth/internal/node/agent"
	"berth.io/berth/internal/node/control"
)

const defaultFuse = 5000

// deviceFlags adds the flags of every command that runs an agent.
func deviceFlags(cmd *cobra.Command, config *agent.Config) {
	flags := cmd.Flags()
	flags.IntVar(&config.Fuse, "fuse", defaultFuse, "how many containers may have /dev/fuse at once; 0 offers it to none")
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
