package cli

import (
	"cmp"
	"path"
	"slices"

	"github.com/spf13/cobra"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/node/agent"
	"berth.io/berth/internal/node/control"
	"berth.io/berth/internal/standalone"
	"berth.io/berth/internal/standalone/routes"
)

func (a *app) volumesCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "volumes", Short: "List volumes and snapshots, with their use", Args: cobra.NoArgs}
	output := outputFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		volumes, err := agent.Volumes(cmd.Context(), a.root)
		if err != nil {
			return err
		}
		state, _ := routes.State.Call(cmd.Context(), a.root, control.Nothing{}) // Only a standalone node that runs has any.
		for _, failure := range standalone.FailedCopies(state.Objects) {
			a.notify(failure.Error())
		}
		return a.listVolumes(*output, volumes, false)
	}
	a.volumesOfCluster(cmd, output)
	return cmd
}

func (a *app) listVolumes(output format, volumes []model.Volume, manyNodes bool) error {
	type c = column[model.Volume]
	plain := !slices.ContainsFunc(volumes, func(v model.Volume) bool { return v.Role != "" })
	return list(a.stdout, output, volumes,
		c{title: "CLAIM", cell: func(v model.Volume) string { return path.Join(v.ClaimNamespace, v.ClaimName) }},
		c{title: "POOL", cell: func(v model.Volume) string { return v.Pool }},
		c{title: "SIZE", cell: func(v model.Volume) string { return units.Bytes(v.SizeBytes) }},
		c{title: "USED", cell: usedBytes},
		c{title: "TYPE", cell: volumeType},
		c{title: "STATE", cell: func(v model.Volume) string { return string(v.State) }},
		c{title: "ROLE", cell: func(v model.Volume) string { return string(v.Role) }, wide: plain},
		c{title: "VOLUME", cell: func(v model.Volume) string { return v.Name }},
		c{title: "NODE", cell: func(v model.Volume) string { return v.Node }, wide: !manyNodes},
		c{title: "CLASS", cell: func(v model.Volume) string { return v.Class }, wide: true},
		c{title: "SOURCE", cell: func(v model.Volume) string { return v.CopyOf }, wide: true},
		c{title: "DISK", cell: func(v model.Volume) string { return v.Disk }, wide: true},
		c{title: "REASON", cell: volumeReason, wide: plain},
	)
}

func volumeReason(v model.Volume) string {
	if v.Role != "" {
		return explainCopy(v)
	}
	return v.Reason
}

func usedBytes(v model.Volume) string { return ifKnown(v.UsedBytes, units.Bytes(v.UsedBytes)) }

func volumeType(v model.Volume) string {
	text := cmp.Or(v.FSType, "block")
	if v.Encrypted {
		text += "+luks"
	}
	if v.IsSnapshot() {
		text += "-snapshot"
	}
	return text
}
