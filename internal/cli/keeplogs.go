package cli

import (
	"github.com/spf13/cobra"

	"berth.io/berth/kubelet"
)

const keepLogsName = "keep-logs"

// keepLogsCommand is what a node leaves behind it when it ends with pods running.
func (a *app) keepLogsCommand() *cobra.Command {
	return &cobra.Command{
		Use:    keepLogsName + " KUBELET_DIRECTORY CRI_SOCKET",
		Short:  "Rotate the logs of running containers while no node does",
		Hidden: true,
		Args:   cobra.ExactArgs(2),
		RunE: func(cmd *cobra.Command, args []string) error {
			return kubelet.KeepLogs(cmd.Context(), args[0], args[1], a.daemonLog())
		},
	}
}
