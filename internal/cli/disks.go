package cli

import (
	"fmt"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/node/agent"
	"berth.io/berth/internal/node/control"
)

func (a *app) disksCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "disks [DEVICE...]",
		Short: "List disks, and why each may be taken or not",
		Long: `List this machine's disks, or those that are named by path or ID. It changes
nothing, and needs no running berth.

With -f, list the disks that the Pools in these files select, in the states that
they would have if the Pools were applied.`,
		Example: "  berth disks\n  berth disks -f pool.yaml",
	}
	output, files := outputFlag(cmd), filesFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, names []string) (err error) {
		var query control.DiskQuery
		if query.Names, err = diskNames(names); err != nil {
			return err
		}
		if query.Pools, err = a.poolsToPreview(*files); err != nil {
			return err
		}
		report, err := agent.Disks(cmd.Context(), a.root, query)
		if err != nil {
			return err
		}
		for _, warning := range report.Warnings {
			a.notify(warning)
		}
		return a.listDisks(*output, report.Disks)
	}
	a.disksOfCluster(cmd, output)
	return cmd
}

// diskNames makes paths absolute, since the agent has another working directory.
// IDs stay as they are: each has a colon, or is one word that names no file.
func diskNames(args []string) (names []string, err error) {
	for _, name := range args {
		if name == "" {
			return nil, badInput("a disk's name cannot be empty")
		}
		if _, missing := filepath.EvalSymlinks(name); missing == nil || strings.HasPrefix(name, ".") {
			if name, err = filepath.Abs(name); err != nil {
				return nil, err
			}
		}
		names = append(names, name)
	}
	return names, nil
}

func (a *app) poolsToPreview(files []string) (pools []v1alpha1.Pool, _ error) {
	if len(files) == 0 {
		return nil, nil
	}
	set, err := a.read(files)
	if err != nil {
		return nil, err
	}
	for _, d := range set.Documents {
		if pool, ok := d.Object.(*v1alpha1.Pool); ok {
			if pools = append(pools, *pool); pool.Spec.NodeSelector != nil {
				fmt.Fprintf(a.stderr, "berth: pool %s: shown as if its nodeSelector matched this machine\n", pool.Name)
			}
		}
	}
	if len(pools) == 0 {
		return nil, badInput("there is no Pool to preview in %s", strings.Join(files, ", "))
	}
	return pools, nil
}

func (a *app) listDisks(output format, disks []model.Disk) error {
	type c = column[model.Disk]
	return list(a.stdout, output, disks,
		c{title: "PATH", cell: func(d model.Disk) string { return d.Path }},
		c{title: "SIZE", cell: func(d model.Disk) string { return units.Bytes(d.SizeBytes) }},
		c{title: "STATE", cell: func(d model.Disk) string { return string(d.State) }},
		c{title: "POOL", cell: func(d model.Disk) string { return d.Pool }},
		c{title: "ID", cell: func(d model.Disk) string { return string(d.ID) }},
		c{title: "TYPE", cell: func(d model.Disk) string { return string(d.Type) }, wide: true},
		c{title: "MODEL", cell: func(d model.Disk) string { return d.Model }, wide: true},
		c{title: "SERIAL", cell: func(d model.Disk) string { return d.Serial }, wide: true},
		c{title: "NUMA", cell: numaNode, wide: true},
		c{title: "REASON", cell: func(d model.Disk) string { return d.Reason }},
	)
}

func numaNode(d model.Disk) string {
	if d.NUMANode == model.NoNUMANode {
		return ""
	}
	return strconv.Itoa(d.NUMANode)
}
