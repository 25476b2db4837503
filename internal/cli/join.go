package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	"github.com/spf13/cobra"
	"k8s.io/klog/v2"

	"berth.io/berth/internal/cluster/joined"
	"berth.io/berth/internal/host/containerd"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/node/control"
	"berth.io/berth/internal/node/supervisor"
	"berth.io/berth/internal/standalone"
)

// membership is how berth node joins a cluster.
type membership struct {
	config    joined.Config
	cniConfig string
	taints    []string
	// kubeletDir is as it was given, with its symbolic links.
	kubeletDir string
	// ownNetwork says that the flags ask for a network other than the cluster's.
	ownNetwork bool
}

var ownNetworkFlags = []string{"cri-socket", "network", "subnet"}

func membershipFlags(cmd *cobra.Command) *membership {
	m := new(membership)
	flags, options := cmd.Flags(), &m.config.Kubelet
	flags.StringVar(&options.Kubeconfig, "kubeconfig", "", "join the cluster in this `file`, which holds a bootstrap token or the node's certificate")
	flags.StringVar(&options.NodeIP, "node-ip", "", "the `address` at which the cluster reaches this node (default: that on the default route)")
	flags.StringSliceVar(&options.AllowedUnsafeSysctls, "allowed-unsafe-sysctls", nil, "the `sysctls` that a cluster's pods may set besides Kubernetes' safe ones; each may end in *")
	flags.StringSliceVar(&m.taints, "register-with-taints", nil, "put these taints on the Node if it is new, as `key=value:effect,...`")
	flags.StringSliceVar(&options.ClusterDNS, "cluster-dns", nil, "the `addresses` of the cluster's name servers")
	flags.StringVar(&options.ClusterDomain, "cluster-domain", "cluster.local", "the cluster's DNS `domain`")
	flags.StringVar(&options.API.Address, "kubelet-address", ":10250", "serve the kubelet's HTTPS API at this `host:port`")
	flags.StringVar(&options.API.ClientCA, "client-ca", "", "the `file` of authorities for callers of the kubelet's API (default: the kubeconfig's)")
	flags.BoolVar(&options.API.RequestCertificate, "request-serving-certificate", false, "have the cluster sign the certificate of the kubelet's API")
	flags.StringVar(&options.ContainerLogDir, "container-log-dir", "/var/log", "keep the logs of a cluster's pods in pods/ and containers/ of this `directory`, for log shippers")
	flags.StringVar(&m.cniConfig, "cni-config", "", "connect a cluster's pods by the CNI configuration in this `directory` (default: "+containerd.ClusterCNIConfig+", unless --network or --subnet is given)")
	moveAddressFlag(cmd, &m.config.Agent)
	for _, own := range ownNetworkFlags {
		cmd.MarkFlagsMutuallyExclusive("cni-config", own)
	}
	return m
}

func (m *membership) wanted() bool { return m.config.Kubelet.Kubeconfig != "" }

// check refuses the flags that do not suit the mode, and values that cannot work.
func (m *membership) check(cmd *cobra.Command) error {
	if !m.wanted() {
		for _, name := range []string{"kubeconfig", "node-ip", "register-with-taints", "allowed-unsafe-sysctls", "cluster-dns", "cluster-domain", "kubelet-address", "client-ca", "request-serving-certificate", "cni-config", "container-log-dir", "move-address"} {
			if cmd.Flags().Changed(name) {
				return badInput("--%s is for a node that joins a cluster: give --kubeconfig a file", name)
			}
		}
		return nil
	}
	m.ownNetwork = slices.ContainsFunc(ownNetworkFlags, cmd.Flags().Changed)
	var err error
	if m.config.Kubelet.Taints, err = parseTaints(m.taints); err != nil {
		return badInput("--register-with-taints: %w", err)
	}
	if err := checkMoveAddress(m.config.Agent.MoveAddress); err != nil {
		return err
	}
	options := m.config.Kubelet
	if _, _, err := kube.Load(options.Kubeconfig, ""); err != nil {
		return control.BadInput(err)
	}
	for _, address := range append([]string{cmp.Or(options.NodeIP, "::1")}, options.ClusterDNS...) {
		if _, err := netip.ParseAddr(address); err != nil {
			return badInput("--node-ip and --cluster-dns take IP addresses, not %q", address)
		}
	}
	if _, _, err := net.SplitHostPort(options.API.Address); err != nil {
		return badInput("--kubelet-address: %w", err)
	}
	if _, err := os.ReadFile(options.API.ClientCA); options.API.ClientCA != "" && err != nil {
		return badInput("--client-ca: %w", err)
	}
	if m.config.Kubelet.ContainerLogDir, err = logDirectory(options.ContainerLogDir); err != nil {
		return badInput("--container-log-dir: %w", err)
	}
	return refuseInCluster(cmd, "sendpod-listen")
}

// logDirectory makes a path absolute, since links lead to it. The directory need not exist yet.
func logDirectory(path string) (string, error) {
	if path == "" {
		return "", errors.New("it needs a directory, such as /var/log")
	}
	if info, err := os.Stat(path); err == nil && !info.IsDir() || errors.Is(err, syscall.ENOTDIR) {
		return "", fmt.Errorf("%s is not a directory", path)
	}
	return filepath.Abs(path)
}

// run is given what berth node's other flags have read.
func (m *membership) run(ctx context.Context, a *app, node *standalone.Config) (err error) {
	c := m.config
	c.Root, c.Runtime, c.Manifests, c.Agent.Agent = node.Root, node.Runtime, node.Manifests, node.Agent
	c.Kubelet.Nodename, c.Kubelet.NodeLabels, c.Kubelet.Logger = node.Name, node.Labels, node.Log
	c.Kubelet.Pressure = node.Pressure
	if c.Kubelet.KubeletDirLink, err = filepath.Abs(m.kubeletDir); err != nil {
		return control.BadInput(err)
	}
	if c.Kubelet.KubeletDir, err = resolve(c.Kubelet.KubeletDirLink); err != nil {
		return control.BadInput(err)
	}
	c.Agent.Agent.Eviction = supervisor.Eviction(c.Root, c.Kubelet.KubeletDir, node.Pressure.DiskThreshold(true))
	if !m.ownNetwork {
		c.Runtime.Network = containerd.Machine
		if c.Runtime.CNIConfig, err = resolve(cmp.Or(m.cniConfig, containerd.ClusterCNIConfig)); err != nil {
			return badInput("--cni-config: %w", err)
		}
	}
	if err := a.requireRuntime(c.Runtime); err != nil {
		return err
	}
	klog.SetSlogLogger(node.Log)
	defer surviveBrokenPipe()()
	return joined.Run(ctx, c)
}
