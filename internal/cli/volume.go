package cli

import "github.com/spf13/cobra"

func (a *app) volumeCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "volume", Short: "Move, promote, roll back, export, import or adopt a volume", Args: cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			return badInput("say what to do with a volume: move, promote, rollback, export, import, adopt, keep or discard")
		},
	}
	cmd.AddCommand(a.moveCommand(), a.promoteCommand(), a.rollbackCommand(), a.exportCommand(), a.importCommand(), a.adoptCommand(), a.keepCommand(), a.discardCommand())
	return cmd
}
