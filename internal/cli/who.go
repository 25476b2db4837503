package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/kubeletdir"
	"berth.io/berth/internal/model/usage"
	"berth.io/berth/internal/node/agent"
	"berth.io/berth/internal/node/control"
)

// shownWidth is about how many characters of IDs a table shows for one holding.
const shownWidth = 40

func (a *app) whoCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "who",
		Short: "List which container holds which disk, device, CPU, claim and FUSE mount",
		Long: `List which container holds which disk, device, CPU, claim and FUSE mount, by joining
the kubelet's PodResources with the ledger. It works with any kubelet, and needs no
running berth. If the kubelet does not answer, it lists what the ledger knows, and
exits with 1. Each FUSE mount's daemon is Answering, Hung, Dead or Unknown.`,
		Args: cobra.NoArgs,
	}
	output := outputFlag(cmd)
	namespace := cmd.Flags().StringP("namespace", "n", "", "list only this `namespace`")
	dir := cmd.Flags().String("kubelet-dir", "", "ask the kubelet of this `directory` (default: that of the root's berth, or "+string(kubeletdir.Stock)+")")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		holdings, err := a.who(cmd.Context(), *dir)
		if err != nil {
			return err
		}
		items := slices.DeleteFunc(holdings.Items, func(h usage.Holding) bool { return *namespace != "" && h.Namespace != *namespace })
		if err := a.listHoldings(*output, items); err != nil || holdings.Gap == "" {
			return err
		}
		return fmt.Errorf("this is not the whole list: %s", holdings.Gap)
	}
	a.whoInCluster(cmd, output, namespace)
	return cmd
}

func (a *app) who(ctx context.Context, kubeletDir string) (control.Holdings, error) {
	if kubeletDir == "" {
		holdings, err := control.Who.Call(ctx, a.root, control.Nothing{})
		if !errors.Is(err, control.ErrNotRunning) {
			return holdings, err
		}
		kubeletDir = filepath.Join(a.root, "kubelet")
		if _, err := os.Stat(kubeletDir); err != nil {
			kubeletDir = string(kubeletdir.Stock)
		}
	}
	return agent.Who(ctx, agent.Config{Root: a.root, KubeletDir: kubeletDir})
}

func (a *app) listHoldings(output format, holdings []usage.Holding) error {
	type c = column[usage.Holding]
	return list(a.stdout, output, holdings,
		c{title: "NAMESPACE", cell: func(h usage.Holding) string { return h.Namespace }},
		c{title: "POD", cell: func(h usage.Holding) string { return cmp.Or(h.Pod, string(h.PodUID)) }},
		c{title: "CONTAINER", cell: func(h usage.Holding) string { return h.Container }},
		c{title: "KIND", cell: func(h usage.Holding) string { return string(h.Kind) }},
		c{title: "RESOURCE", cell: func(h usage.Holding) string { return h.Resource }},
		c{title: "AMOUNT", cell: amount},
		c{title: "HOLDS", cell: held},
		c{title: "POOL", cell: func(h usage.Holding) string { return h.Pool }, wide: true},
		c{title: "DISK", cell: func(h usage.Holding) string { return string(h.Disk) }, wide: true},
	)
}

func held(h usage.Holding) string {
	if h.Kind == usage.FUSE {
		return fmt.Sprintf("%s (%s)", h.Path, h.Daemon)
	}
	return cmp.Or(h.Path, string(h.Disk), abridge(h.IDs))
}

func amount(h usage.Holding) string {
	if h.Kind == usage.FUSE {
		return "1"
	}
	if h.SizeBytes > 0 {
		return units.Bytes(h.SizeBytes)
	}
	return strconv.Itoa(len(h.IDs))
}

// abridge shows the first IDs, and counts the rest.
func abridge(ids []string) string {
	width := 0
	for i, id := range ids {
		if width += len(id) + 1; i > 0 && width > shownWidth {
			return fmt.Sprintf("%s and %d more", strings.Join(ids[:i], ","), len(ids)-i)
		}
	}
	return strings.Join(ids, ",")
}
