package cli

import (
	"cmp"
	"context"
	"errors"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
	metavalidation "k8s.io/apimachinery/pkg/apis/meta/v1/validation"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"berth.io/berth/internal/host/kubeletdir"
	"berth.io/berth/internal/node/control"
	"berth.io/berth/internal/standalone"
	"berth.io/berth/internal/standalone/sendpod"
)

func (a *app) nodeCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "node",
		Short: "Run this machine's pods until stopped",
		Long: `Run the pods that were applied to this machine, until stopped. With --kubeconfig,
join that cluster as a node and run the pods that it assigns.

SIGTERM or Ctrl-C stops the pods gracefully and unmounts their volumes, and a second
one kills them. They start again with the node. After SIGUSR2, or if the node is
killed, they keep running, and the next node adopts them.`,
		Args: cobra.NoArgs,
	}
	config := nodeFlags(cmd)
	listenFlag(cmd, &config.Agent)
	sendPodFlags(cmd, &config.SendPod)
	cluster := membershipFlags(cmd)
	cmd.Flags().StringVar(&config.Manifests, "manifests", "", "keep the manifests in this `directory` applied")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		cluster.kubeletDir = cmp.Or(config.Agent.KubeletDir, string(kubeletdir.Stock))
		if err := errors.Join(a.complete(config), cluster.check(cmd)); err != nil {
			return err
		}
		config.Log = a.daemonLog()
		ctx, release := detachable(cmd.Context())
		defer release()
		if cluster.wanted() {
			return a.untilInsisted(ctx, config, cmp.Or(config.Agent.KubeletDir, string(kubeletdir.Stock)), func() error { return cluster.run(ctx, a, config) })
		}
		return a.withNode(ctx, config, func(node *standalone.Node) error {
			return node.Run(ctx, func(ctx context.Context) error {
				config.Log.Info("the node is ready", "name", config.Name, "root", a.root)
				<-ctx.Done()
				config.Log.Info("stopping the node", "cause", context.Cause(ctx))
				return nil
			})
		})
	}
	return cmd
}

// nodeFlags adds the flags that berth run and berth node share.
func nodeFlags(cmd *cobra.Command) *standalone.Config {
	config := new(standalone.Config)
	flags := cmd.Flags()
	flags.StringVar(&config.Name, "node-name", "", "the node's `name` (default: the host name)")
	flags.StringToStringVar(&config.Labels, "node-labels", nil, "the node's labels, as `key=value,...`")
	flags.StringVar(&config.Agent.KubeletDir, "kubelet-dir", "", "the `directory` for pods' files and plugins' sockets (default: kubelet under the root, or /var/lib/kubelet in a cluster)")
	runtimeFlags(cmd, &config.Runtime)
	pressureFlags(cmd, &config.Pressure)
	resourceFlags(cmd, &config.Runtime.Resources)
	deviceFlags(cmd, &config.Agent)
	return config
}

// complete checks what nodeFlags read, and fills in the rest.
func (a *app) complete(config *standalone.Config) (err error) {
	config.Root = a.root
	if config.Name, err = nodeName(config.Name); err != nil {
		return err
	}
	if err := checkLabels(config.Labels); err != nil {
		return err
	}
	if err := errors.Join(checkRuntimeFlags(config.Runtime), checkResourceFlags(config), control.BadInput(config.SendPod.Check())); err != nil {
		return err
	}
	for _, dir := range []*string{&config.Agent.KubeletDir, &config.Manifests} {
		if *dir != "" {
			if *dir, err = resolve(*dir); err != nil {
				return control.BadInput(err)
			}
		}
	}
	if _, err := os.ReadDir(config.Manifests); config.Manifests != "" && err != nil {
		return badInput("--manifests: %w", err)
	}
	return checkDeviceFlags(config.Agent)
}

func checkLabels(labels map[string]string) error {
	return control.BadInput(metavalidation.ValidateLabels(labels, field.NewPath("--node-labels")).ToAggregate())
}

func nodeName(name string) (string, error) {
	if name == "" {
		host, err := os.Hostname()
		if err != nil {
			return "", err
		}
		name = strings.ToLower(host)
	}
	if faults := validation.IsDNS1123Subdomain(name); len(faults) > 0 {
		return "", badInput("%q cannot name a node; give --node-name in lower-case letters, digits, '-' and '.'", name)
	}
	return name, nil
}

// withNode checks the machine, and holds the root while use runs.
func (a *app) withNode(ctx context.Context, config *standalone.Config, use func(*standalone.Node) error) error {
	if err := a.requireRuntime(config.Runtime); err != nil {
		return err
	}
	defer surviveBrokenPipe()()
	return a.untilInsisted(ctx, config, cmp.Or(config.Agent.KubeletDir, filepath.Join(a.root, "kubelet")), func() error {
		starting, started := config.Runtime.Starting(ctx, config.Root)
		defer started()
		node, err := standalone.Open(starting, *config)
		if err != nil {
			return err
		}
		return errors.Join(use(node), node.Close())
	})
}

// surviveBrokenPipe keeps a closed pipe from ending berth before it has unmounted.
func surviveBrokenPipe() (release func()) {
	broken := make(chan os.Signal, 1)
	signal.Notify(broken, syscall.SIGPIPE)
	return func() { signal.Stop(broken) }
}

func sendPodFlags(cmd *cobra.Command, tcp *sendpod.TCP) {
	flags := cmd.Flags()
	flags.StringVar(&tcp.Address, "sendpod-listen", "", "also serve SendPod at this `host[:port]`; the port defaults to "+sendpod.Port)
	flags.StringVar(&tcp.CertFile, "sendpod-cert", "", "the server's certificate `file` for --sendpod-listen")
	flags.StringVar(&tcp.KeyFile, "sendpod-key", "", "the `file` of the key of --sendpod-cert")
	flags.StringVar(&tcp.ClientCAFile, "sendpod-client-ca", "", "the `file` of the authorities whose clients may send pods")
	flags.BoolVar(&tcp.Insecure, "sendpod-insecure", false, "serve --sendpod-listen with no TLS: anyone who can connect can run code as root")
}
