package containerd

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"

	"berth.io/berth/internal/host/iptables"
)

// Network is what pods are connected to.
type Network string

const (
	// Bridge gives each pod an address on a bridge, with masquerading and host ports.
	Bridge Network = "bridge"
	// None gives each pod a loopback interface only, and leaves the machine's network alone.
	None Network = "none"
	// Machine connects pods as the files in Config.CNIConfig say, which may come later.
	Machine Network = "machine"
)

// standardPlugins are the places in which distributions install CNI's own plugins.
var standardPlugins = []string{"/usr/lib/cni", "/usr/libexec/cni"}

// PluginDirectory returns the directory that holds the standard CNI plugins.
func PluginDirectory() (string, error) {
	dirs := append(slices.Clone(standardPlugins), addOnPlugins)
	for _, dir := range dirs {
		if _, err := os.Stat(filepath.Join(dir, "bridge")); err == nil {
			return dir, nil
		}
	}
	return "", fmt.Errorf("the CNI plugins are in none of %s: install containernetworking-plugins", strings.Join(dirs, ", "))
}

// cniDirectories returns where containerd finds plugins and their configuration.
func (c Config) cniDirectories() (plugins, config string, err error) {
	if c.Network != Machine {
		plugins, err = PluginDirectory()
		return plugins, inside + "/cni", err
	}
	return inside + "/" + pluginLinks, c.CNIConfig, nil
}

// Bridge derives a name and a subnet from the directory, so that several roots
// can run on one machine.
func (c Config) Bridge() (name string, subnet netip.Prefix) {
	sum := sha256.Sum256([]byte(c.Dir))
	return fmt.Sprintf("berth%x", sum[:3]), cmp.Or(c.Subnet, netip.PrefixFrom(netip.AddrFrom4([4]byte{10, 213, sum[0], 0}), 24))
}

const (
	bridgeTemplate = `{"type": "bridge", "bridge": %q, "isDefaultGateway": true, "ipMasq": true, "hairpinMode": true,
 "ipam": {"type": "host-local", "subnet": %q, "dataDir": "/run/containerd/addresses"}},
{"type": "portmap", "capabilities": {"portMappings": true}}`
	// containerd raises the loopback interface itself, but insists on being told an address.
	loopbackOnly = `{"type": "static", "ipam": {"type": "static", "addresses": [{"address": "127.0.0.1/8"}]}}`
)

// networkConfig returns a CNI configuration list.
func (d *Daemon) networkConfig() ([]byte, error) {
	name, subnet := d.Bridge()
	plugins, known := map[Network]string{Bridge: fmt.Sprintf(bridgeTemplate, name, subnet), None: loopbackOnly, Machine: ""}[d.Network]
	if !known {
		return nil, fmt.Errorf("unknown network %q", d.Network)
	}
	return fmt.Appendf(nil, `{"cniVersion": "1.0.0", "name": %q, "plugins": [%s]}`, name, plugins), nil
}

// readdressBridge gives a bridge that was left with another subnet the present one. CNI's plugin
// refuses a bridge whose first address is not its gateway. The others stay while pods may use them.
func (d *Daemon) readdressBridge() error {
	name, subnet := d.Bridge()
	link, err := netlink.LinkByName(name)
	if _, absent := errors.AsType[netlink.LinkNotFoundError](err); absent || d.Network != Bridge {
		return nil
	}
	var old []netlink.Addr
	if err == nil {
		old, err = netlink.AddrList(link, netlink.FAMILY_V4)
	}
	gateway := netlink.Addr{IPNet: &net.IPNet{IP: subnet.Addr().Next().AsSlice(), Mask: net.CIDRMask(subnet.Bits(), 32)}}
	if err == nil && (len(old) == 0 || old[0].Equal(gateway)) {
		return nil
	}
	for _, address := range slices.Backward(old) {
		err = errors.Join(err, netlink.AddrDel(link, &address))
	}
	if len(d.leaseHolders()) == 0 {
		old = nil
	}
	for _, address := range append([]netlink.Addr{gateway}, slices.DeleteFunc(old, gateway.Equal)...) {
		err = errors.Join(err, netlink.AddrAdd(link, &address))
	}
	if err != nil {
		return fmt.Errorf("move the bridge %s to %s: %w", name, subnet, err)
	}
	return nil
}

func (d *Daemon) removeBridge() error {
	name, _ := d.Bridge()
	link, err := netlink.LinkByName(name)
	if _, absent := errors.AsType[netlink.LinkNotFoundError](err); absent {
		return nil
	}
	if err == nil {
		err = netlink.LinkDel(link)
	}
	if err != nil {
		return fmt.Errorf("remove the bridge %s: %w", name, err)
	}
	return nil
}

// forwardRules let pods out, and replies and host ports in, where the FORWARD
// policy is DROP, as Docker makes it. The machine's own rules come first.
func (d *Daemon) forwardRules() []iptables.Rule {
	if d.Network != Bridge {
		return nil
	}
	return d.bridgeRules()
}

func (d *Daemon) bridgeRules() []iptables.Rule {
	name, _ := d.Bridge()
	return []iptables.Rule{
		{Table: "filter", Chain: "FORWARD", Spec: []string{"-i", name, "-j", "ACCEPT"}},
		{Table: "filter", Chain: "FORWARD", Spec: []string{"-o", name, "-m", "conntrack", "--ctstate", "RELATED,ESTABLISHED,DNAT", "-j", "ACCEPT"}},
	}
}

func (d *Daemon) allowForwarding(ctx context.Context) error {
	if err := iptables.Ensure(ctx, d.forwardRules()...); err != nil {
		return fmt.Errorf("let pods' traffic through: %w", err)
	}
	return nil
}
