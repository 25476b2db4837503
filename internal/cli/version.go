package cli

import (
	"fmt"

	"github.com/spf13/cobra"

	"berth.io/berth/internal/base/version"
)

func (a *app) versionCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "version", Short: "Print the version", Args: cobra.NoArgs}
	output := outputFlag(cmd)
	cmd.RunE = func(*cobra.Command, []string) error {
		build := version.Current()
		if !output.isTable() {
			return encode(a.stdout, *output, build)
		}
		_, err := fmt.Fprintln(a.stdout, "berth", build.Version, build.Go, build.Platform)
		return err
	}
	return cmd
}
