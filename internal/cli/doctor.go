package cli

import (
	"github.com/spf13/cobra"

	"berth.io/berth/internal/node/doctor"
)

func (a *app) doctorCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Check this machine's prerequisites",
		Long:  "Check this machine's prerequisites, and exit with 1 if pods or volumes lack one.",
		Args:  cobra.NoArgs,
	}
	output := outputFlag(cmd)
	cmd.RunE = func(*cobra.Command, []string) error {
		checks := doctor.Examine(a.root)
		type c = column[doctor.Check]
		err := list(a.stdout, *output, checks,
			c{title: "CHECK", cell: func(d doctor.Check) string { return d.Name }},
			c{title: "NEEDED FOR", cell: func(d doctor.Check) string { return string(d.NeededFor) }},
			c{title: "RESULT", cell: func(d doctor.Check) string { return map[bool]string{true: "ok", false: "MISSING"}[d.OK] }},
			c{title: "DETAIL", cell: func(d doctor.Check) string { return d.Detail }},
		)
		if err == nil && doctor.Require(checks, doctor.Pods, doctor.Containerd, doctor.Volumes) != nil {
			return exitStatus(exitFailed)
		}
		return err
	}
	return cmd
}
