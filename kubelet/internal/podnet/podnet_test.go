package podnet_test

import (
	"fmt"
	"strings"
	"testing"
	"testing/fstest"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/kubelet/internal/podnet"
)

var names = podnet.Names{Domain: "cluster.local"}

func host(resolvConf string) fstest.MapFS {
	return fstest.MapFS{
		"etc/resolv.conf":                 {Data: []byte(resolvConf)},
		"run/systemd/resolve/resolv.conf": {Data: []byte("nameserver 192.0.2.53\n")},
		"etc/hosts":                       {Data: []byte("192.0.2.1 machine")},
	}
}

func TestResolvers(t *testing.T) {
	own := &corev1.PodDNSConfig{
		Nameservers: []string{"192.0.2.2", "192.0.2.1"}, Searches: []string{"b"},
		Options: []corev1.PodDNSConfigOption{{Name: "ndots", Value: new("2")}, {Name: "edns0"}},
	}
	const plain, stub = "# comment\r\nnameserver 192.0.2.1 ; more\r\ndomain old\nsearch a .\noptions ndots:5 rotate", "nameserver 127.0.0.53\nsearch a"
	for name, c := range map[string]struct {
		file string
		spec corev1.PodSpec
		want string
	}{
		"the machine's":            {plain, corev1.PodSpec{}, "[192.0.2.1] [a] [ndots:5 rotate]"},
		"merged with the pod's":    {plain, corev1.PodSpec{DNSConfig: own}, "[192.0.2.1 192.0.2.2] [a b] [rotate ndots:2 edns0]"},
		"only the pod's":           {plain, corev1.PodSpec{DNSConfig: own, DNSPolicy: corev1.DNSNone}, "[192.0.2.2 192.0.2.1] [b] [ndots:2 edns0]"},
		"behind a stub":            {stub, corev1.PodSpec{}, "[192.0.2.53] [a] []"},
		"a stub that is reachable": {stub, corev1.PodSpec{HostNetwork: true}, "[127.0.0.53] [a] []"},
	} {
		config, err := names.DNS(&corev1.Pod{Spec: c.spec}, host(c.file))
		if got := fmt.Sprint(config.GetServers(), config.GetSearches(), config.GetOptions()); err != nil || got != c.want {
			t.Errorf("%s: got %s, %v; want %s", name, got, err, c.want)
		}
	}
}

func FuzzResolvConf(f *testing.F) {
	f.Add("nameserver ::1\nnameserver 192.0.2.1\nsearch a b\noptions x:1 # y")
	f.Fuzz(func(t *testing.T, file string) {
		config, err := names.DNS(new(corev1.Pod), host(file))
		if err != nil || len(config.Servers) == 0 || len(config.Servers) > 3 || strings.ContainsAny(strings.Join(config.Searches, ""), "\n #") {
			t.Errorf("got %v, %v", config, err)
		}
	})
}

func TestNames(t *testing.T) {
	pod := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: strings.Repeat("a", 62) + "-tail"},
		Status:     corev1.PodStatus{PodIPs: []corev1.PodIP{{IP: "192.0.2.9"}}},
	}
	if got := names.Hostname(pod); got != strings.Repeat("a", 62) {
		t.Errorf("a long name gives %q", got)
	}
	pod.Spec = corev1.PodSpec{Hostname: "db", Subdomain: "set", SetHostnameAsFQDN: new(true)}
	hosts, err := names.Hosts(pod, host(""))
	if full := names.Hostname(pod); err != nil || full != "db.set.ns.svc.cluster.local" || !strings.HasSuffix(string(hosts), "192.0.2.9\t"+full+"\tdb\n") {
		t.Errorf("got %q and %q, %v", full, hosts, err)
	}
	pod.Spec = corev1.PodSpec{Hostname: "db", Subdomain: "set", HostnameOverride: new("mail.example")}
	hosts, err = names.Hosts(pod, host(""))
	if name := names.Hostname(pod); err != nil || name != "mail.example" ||
		!strings.HasPrefix(string(hosts), "# Kubernetes-managed hosts file.\n") || !strings.HasSuffix(string(hosts), "192.0.2.9\tmail.example\n") {
		t.Errorf("with an override: got %q and %q, %v", name, hosts, err)
	}
	pod.Spec = corev1.PodSpec{HostNetwork: true, HostAliases: []corev1.HostAlias{{IP: "192.0.2.2", Hostnames: []string{"x"}}}}
	if hosts, err := names.Hosts(pod, host("")); err != nil || string(hosts) != "# Kubernetes-managed hosts file (host network).\n192.0.2.1 machine\n192.0.2.2\tx\n" {
		t.Errorf("on the host's network: got %q, %v", hosts, err)
	}
}

func TestHostPortsClashOnlyOnOneAddressAndProtocol(t *testing.T) {
	pod := func(ip string, protocol corev1.Protocol) *corev1.Pod {
		return &corev1.Pod{Spec: corev1.PodSpec{Containers: []corev1.Container{{Ports: []corev1.ContainerPort{{HostPort: 80, HostIP: ip, Protocol: protocol}}}}}}
	}
	for other, want := range map[*corev1.Pod]bool{pod("", "TCP"): true, pod("192.0.2.1", "TCP"): true, pod("192.0.2.2", "TCP"): false, pod("", "UDP"): false} {
		if _, got := podnet.SharedHostPort(pod("192.0.2.1", "TCP"), other); got != want {
			t.Errorf("%v: got %t", other.Spec.Containers[0].Ports, got)
		}
	}
}
