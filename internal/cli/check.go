package cli

import (
	"fmt"

	"github.com/spf13/cobra"

	"berth.io/berth/internal/agent"
	"berth.io/berth/internal/doctor"
	"berth.io/berth/internal/standalone"
)

func (a *app) checkCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "check",
		Short: "Compare the ledger with the machine",
		Long:  "Compare the ledger with the machine and with the stored claims, and exit with 1 if\nthey differ. It changes nothing, and needs no running node.",
		Args:  cobra.NoArgs,
	}
	output := outputFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		findings, err := agent.Check(cmd.Context(), a.root)
		if err != nil {
			return err
		}
		objects, err := storedObjects(cmd.Context(), a.root)
		if err != nil {
			return err
		}
		volumes, err := agent.Volumes(cmd.Context(), a.root)
		if err != nil {
			return err
		}
		findings = append(findings, standalone.LostVolumes(volumes, objects)...)
		if len(findings) == 0 && output.isTable() {
			fmt.Fprintln(a.stdout, "The ledger and the machine agree.")
			return nil
		}
		type c = column[agent.Finding]
		err = list(a.stdout, *output, findings,
			c{title: "SUBJECT", cell: func(f agent.Finding) string { return f.Subject }},
			c{title: "PROBLEM", cell: func(f agent.Finding) string { return f.Problem }},
		)
		if err == nil && len(findings) > 0 {
			return exitStatus(exitFailed)
		}
		return err
	}
	return cmd
}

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
