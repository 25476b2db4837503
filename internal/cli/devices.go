package cli

import (
	"github.com/spf13/cobra"

	"berth.io/berth/internal/agent"
)

const defaultFuse = 5000

// deviceFlags adds the flags of every command that runs an agent.
func deviceFlags(cmd *cobra.Command, config *agent.Config) {
	cmd.Flags().IntVar(&config.Fuse, "fuse", defaultFuse, "how many containers may have /dev/fuse at once; 0 offers it to none")
}

func checkDeviceFlags(config agent.Config) error {
	if config.Fuse < 0 {
		return badInput("--fuse cannot be negative")
	}
	return nil
}
