package cli

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/cluster/inspect"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model"
)

func (a *app) disksOfCluster(cmd *cobra.Command, output *format) {
	node := nodeFlag(cmd)
	a.orOnCluster(cmd, func(ctx context.Context, client *kube.Client, _ string, names []string) error {
		disks, err := inspect.Disks(ctx, client, *node, names...)
		if err != nil {
			return err
		}
		type disk = inspect.Disk
		type c = column[disk]
		return list(a.stdout, *output, disks,
			c{title: "NODE", cell: func(d disk) string { return d.Node }},
			c{title: "PATH", cell: func(d disk) string { return d.Path }},
			c{title: "SIZE", cell: func(d disk) string { return units.Bytes(d.SizeBytes) }},
			c{title: "STATE", cell: func(d disk) string { return d.State }},
			c{title: "POOL", cell: func(d disk) string { return d.Pool }},
			c{title: "ID", cell: func(d disk) string { return d.ID }},
			c{title: "TYPE", cell: func(d disk) string { return string(d.Type) }, wide: true},
			c{title: "MODEL", cell: func(d disk) string { return d.Model }, wide: true},
			c{title: "SERIAL", cell: func(d disk) string { return d.Serial }, wide: true},
			c{title: "REASON", cell: func(d disk) string { return strings.TrimSuffix(d.Reason+"; "+d.Silence, "; ") }},
		)
	}, "filename")
}

func (a *app) volumesOfCluster(cmd *cobra.Command, output *format) {
	node := nodeFlag(cmd)
	a.orOnCluster(cmd, func(ctx context.Context, client *kube.Client, _ string, _ []string) error {
		volumes, err := inspect.Volumes(ctx, client)
		if err != nil {
			return err
		}
		return a.listVolumes(*output, slices.DeleteFunc(volumes, func(v model.Volume) bool { return *node != "" && v.Node != *node }), true)
	})
}

func (a *app) whoInCluster(cmd *cobra.Command, output *format, namespace *string) {
	a.orOnCluster(cmd, func(ctx context.Context, client *kube.Client, _ string, _ []string) error {
		holdings, err := inspect.Who(ctx, client)
		if err != nil {
			return err
		}
		type held = inspect.Holding
		type c = column[held]
		return list(a.stdout, *output, slices.DeleteFunc(holdings, func(h held) bool { return *namespace != "" && h.Namespace != *namespace }),
			c{title: "NODE", cell: func(h held) string { return h.Node }},
			c{title: "NAMESPACE", cell: func(h held) string { return h.Namespace }},
			c{title: "POD", cell: func(h held) string { return h.Pod }},
			c{title: "RESOURCE", cell: func(h held) string { return h.Resource }},
			c{title: "HOLDS", cell: func(h held) string { return cmp.Or(h.Path, h.Disk, h.Volume) }},
			c{title: "VOLUME", cell: func(h held) string { return h.Volume }, wide: true},
			c{title: "DISK", cell: func(h held) string { return h.Disk }, wide: true},
		)
	}, "kubelet-dir")
}
