package cli

import (
	"cmp"
	"path"
	"slices"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/util/duration"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/backup"
	"berth.io/berth/internal/node/agent"
	"berth.io/berth/internal/node/control"
	"berth.io/berth/internal/standalone"
	"berth.io/berth/internal/standalone/routes"
	"berth.io/berth/internal/standalone/store"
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
		return a.listVolumes(*output, withBackups(volumes, store.List[*v1alpha1.Backup](state.Objects.Objects())), false)
	}
	a.volumesOfCluster(cmd, output)
	return cmd
}

func (a *app) listVolumes(output format, volumes []model.Volume, manyNodes bool) error {
	type c = column[model.Volume]
	plain := !slices.ContainsFunc(volumes, func(v model.Volume) bool { return v.Role != "" })
	alone := !slices.ContainsFunc(volumes, func(v model.Volume) bool { return v.Standby != model.StandbyState{} })
	sound := plain && !slices.ContainsFunc(volumes, func(v model.Volume) bool { return v.Standby.Reason != "" })
	return list(a.stdout, output, volumes,
		c{title: "CLAIM", cell: func(v model.Volume) string { return path.Join(v.ClaimNamespace, v.ClaimName) }},
		c{title: "POOL", cell: func(v model.Volume) string { return v.Pool }},
		c{title: "SIZE", cell: func(v model.Volume) string { return units.Bytes(v.SizeBytes) }},
		c{title: "USED", cell: usedBytes},
		c{title: "TYPE", cell: volumeType},
		c{title: "STATE", cell: func(v model.Volume) string { return string(v.State) }},
		c{title: "BACKUP", cell: backupAge, wide: !slices.ContainsFunc(volumes, func(v model.Volume) bool { return !v.LastBackup.IsZero() })},
		c{title: "ROLE", cell: func(v model.Volume) string { return string(v.Role) }, wide: plain},
		c{title: "VOLUME", cell: func(v model.Volume) string { return v.Name }},
		c{title: "NODE", cell: func(v model.Volume) string { return v.Node }, wide: !manyNodes},
		c{title: "STANDBY", cell: func(v model.Volume) string { return standbyAge(v.Standby) }, wide: alone},
		c{title: "CLASS", cell: func(v model.Volume) string { return v.Class }, wide: true},
		c{title: "SOURCE", cell: func(v model.Volume) string { return v.CopyOf }, wide: true},
		c{title: "DISK", cell: func(v model.Volume) string { return v.Disk }, wide: true},
		c{title: "REASON", cell: volumeReason, wide: sound},
	)
}

// withBackups notes in volumes when each was last backed up.
func withBackups(volumes []model.Volume, backups []*v1alpha1.Backup) []model.Volume {
	last := backup.LastBackups(backups)
	for i, v := range volumes {
		volumes[i].LastBackup = last[v.Name]
	}
	return volumes
}

func backupAge(v model.Volume) string {
	if v.LastBackup.IsZero() {
		return ""
	}
	return duration.HumanDuration(time.Since(v.LastBackup))
}

func volumeReason(v model.Volume) string {
	if v.Role != "" {
		return explainCopy(v)
	}
	if v.Reason == "" && v.Standby.Reason != "" {
		return "its standby: " + v.Standby.Reason
	}
	return v.Reason
}

func usedBytes(v model.Volume) string { return ifKnown(v.UsedBytes, units.Bytes(v.UsedBytes)) }

func volumeType(v model.Volume) string {
	text := cmp.Or(v.FSType, "block")
	if v.Encrypted {
		text += "+luks"
	}
	if v.Temporary() {
		text += "-temporary"
	} else if v.IsSnapshot() {
		text += "-snapshot"
	}
	return text
}
