// Package podnet works out a pod's names and resolvers, and dials into its
// network. It never changes a network: the runtime's CNI plugins do.
package podnet

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/utils/ptr"

	"berth.io/berth/internal/model/podspec"
)

// maxNameservers is the most that resolvers read.
const maxNameservers = 3

// HostFiles is the machine's filesystem.
func HostFiles() fs.FS { return os.DirFS("/") }

// Names is how a cluster names its pods and Services.
type Names struct {
	// Servers resolve the cluster's names. With none, pods use the machine's resolvers.
	Servers []string
	Domain  string
}

// DNS returns the pod's resolver configuration: the cluster's servers, the machine's
// or none, as its dnsPolicy says, and then its own dnsConfig.
func (n Names) DNS(pod *corev1.Pod, host fs.FS) (*runtimeapi.DNSConfig, error) {
	config := new(runtimeapi.DNSConfig)
	if pod.Spec.DNSPolicy != corev1.DNSNone {
		var err error
		if config, err = hostDNS(host, pod.Spec.HostNetwork); err != nil {
			return nil, err
		}
	}
	if len(n.Servers) > 0 && podspec.WantsClusterDNS(pod) {
		searches := []string{pod.Namespace + ".svc." + n.Domain, "svc." + n.Domain, n.Domain}
		config = &runtimeapi.DNSConfig{Servers: slices.Clone(n.Servers), Searches: union(searches, config.Searches), Options: []string{"ndots:5"}}
	}
	if own := pod.Spec.DNSConfig; own != nil {
		config.Servers = union(config.Servers, own.Nameservers)
		config.Searches = union(config.Searches, own.Searches)
		for _, option := range own.Options {
			config.Options = slices.DeleteFunc(config.Options, func(old string) bool {
				name, _, _ := strings.Cut(old, ":")
				return name == option.Name
			})
			if option.Value != nil && *option.Value != "" {
				option.Name += ":" + *option.Value
			}
			config.Options = append(config.Options, option.Name)
		}
	}
	config.Servers = config.Servers[:min(len(config.Servers), maxNameservers)]
	return config, nil
}

// hostDNS leaves out the servers on the machine's loopback, which a pod with a
// network of its own cannot reach. systemd-resolved lists its upstreams apart.
func hostDNS(host fs.FS, hostNetwork bool) (*runtimeapi.DNSConfig, error) {
	config, err := readResolvConf(host, "etc/resolv.conf")
	if err != nil || hostNetwork {
		return config, err
	}
	if config.Servers = slices.DeleteFunc(config.Servers, isLoopback); len(config.Servers) > 0 {
		return config, nil
	}
	upstream, err := readResolvConf(host, "run/systemd/resolve/resolv.conf")
	config.Servers = slices.DeleteFunc(upstream.GetServers(), isLoopback)
	return config, err
}

func isLoopback(server string) bool {
	ip, err := netip.ParseAddr(server)
	return err == nil && ip.IsLoopback()
}

func readResolvConf(host fs.FS, path string) (*runtimeapi.DNSConfig, error) {
	data, err := fs.ReadFile(host, path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("read the machine's resolvers: %w", err)
	}
	config := new(runtimeapi.DNSConfig)
	for line := range strings.Lines(string(data)) {
		if comment := strings.IndexAny(line, "#;"); comment >= 0 {
			line = line[:comment]
		}
		words := strings.Fields(line)
		if len(words) < 2 {
			continue
		}
		switch words[0] {
		case "nameserver":
			config.Servers = union(config.Servers, words[1:2])
		case "search", "domain":
			config.Searches = slices.DeleteFunc(words[1:], func(domain string) bool { return domain == "." })
		case "options":
			config.Options = union(config.Options, words[1:])
		}
	}
	return config, nil
}

func union(list, more []string) []string {
	for _, item := range more {
		if !slices.Contains(list, item) {
			list = append(list, item)
		}
	}
	return list
}

// Hostname returns the name that the pod's kernel reports.
func (n Names) Hostname(pod *corev1.Pod) string {
	names := n.hostnames(pod)
	if ptr.Deref(pod.Spec.SetHostnameAsFQDN, false) {
		return names[0]
	}
	return names[len(names)-1]
}

// hostnames returns the pod's full name, if it has a subdomain, and its short one.
func (n Names) hostnames(pod *corev1.Pod) []string {
	short := cmp.Or(ptr.Deref(pod.Spec.HostnameOverride, ""), pod.Spec.Hostname, pod.Name)
	short = strings.TrimRight(short[:min(len(short), validation.DNS1123LabelMaxLength)], "-.")
	if pod.Spec.Subdomain == "" || pod.Spec.HostnameOverride != nil {
		return []string{short}
	}
	return []string{strings.Join([]string{short, pod.Spec.Subdomain, pod.Namespace, "svc", n.Domain}, "."), short}
}

// Hosts returns the pod's /etc/hosts. Its status must hold its addresses.
func (n Names) Hosts(pod *corev1.Pod, host fs.FS) ([]byte, error) {
	// Programs tell by these first lines who wrote the file.
	text := []byte("# Kubernetes-managed hosts file.\n127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n")
	if pod.Spec.HostNetwork {
		machine, err := fs.ReadFile(host, "etc/hosts")
		if err == nil {
			text = fmt.Appendf(nil, "# Kubernetes-managed hosts file (host network).\n%s\n", machine)
		} else if !errors.Is(err, fs.ErrNotExist) {
			return nil, fmt.Errorf("read the machine's hosts: %w", err)
		}
	} else {
		for _, address := range pod.Status.PodIPs {
			text = fmt.Appendf(text, "%s\t%s\n", address.IP, strings.Join(n.hostnames(pod), "\t"))
		}
	}
	for _, alias := range pod.Spec.HostAliases {
		text = fmt.Appendf(text, "%s\t%s\n", alias.IP, strings.Join(alias.Hostnames, "\t"))
	}
	return text, nil
}
