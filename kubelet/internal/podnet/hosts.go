package podnet

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/utils/ptr"
)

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
