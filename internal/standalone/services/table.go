// Package services gives one machine's pods the Service names and addresses that
// they would have in a cluster, by DNS and NAT. It never carries their traffic.
package services

import (
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"net/netip"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/intstr"

	"berth.io/berth/internal/model/podspec"
)

// zone is the cluster's domain, as DNS writes it.
const zone = "cluster.local."

// Range holds the addresses of Services. No interface has one: NAT replaces them.
func Range() netip.Prefix { return netip.MustParsePrefix("10.214.0.0/16") }

// Resolver is the address at which pods ask for names.
func Resolver() netip.Addr { return netip.MustParseAddr("10.214.0.10") }

// Table is what Services mean at one moment.
type Table struct {
	// Names has each name in lower case, with its final dot.
	Names  map[string]Records
	Routes []Route
}

// Records is what DNS says of one name.
type Records struct {
	Addresses []netip.Addr
	Alias     string
	Servers   []Server
}

// Server is a named port's place.
type Server struct {
	Name string
	Port uint16
}

// Route leads from one port of a Service to its ready pods.
type Route struct {
	Protocol corev1.Protocol
	From     netip.AddrPort
	To       []netip.AddrPort
}

// Plan returns the table for Services, the oldest first. An address follows from
// the salt and the Service's name, so it outlasts restarts with nothing stored.
func Plan(services []*corev1.Service, pods []*corev1.Pod, salt string) Table {
	t := Table{Names: map[string]Records{}}
	taken := map[netip.Addr]bool{}
	for _, service := range services {
		name := fmt.Sprintf("%s.%s.svc.%s", service.Name, service.Namespace, zone)
		switch members := membersOf(service, pods); {
		case service.Spec.Type == corev1.ServiceTypeExternalName:
			t.Names[name] = Records{Alias: strings.TrimSuffix(service.Spec.ExternalName, ".") + "."}
		case service.Spec.ClusterIP == corev1.ClusterIPNone:
			t.addHeadless(name, service, members)
		default:
			t.addVirtual(name, allocate(salt+name, taken), service, members)
		}
	}
	return t
}

// member is a pod that a Service sends to.
type member struct {
	*corev1.Pod
	address netip.Addr
}

func membersOf(service *corev1.Service, pods []*corev1.Pod) (members []member) {
	selector := labels.SelectorFromValidatedSet(service.Spec.Selector)
	for _, pod := range pods {
		address, err := netip.ParseAddr(pod.Status.PodIP)
		if err == nil && address.Is4() && !address.IsLoopback() && pod.Namespace == service.Namespace && !selector.Empty() && selector.Matches(labels.Set(pod.Labels)) &&
			!podspec.Ended(pod) && (podspec.Ready(pod) || service.Spec.PublishNotReadyAddresses) {
			members = append(members, member{pod, address})
		}
	}
	return members
}

// target returns the pod's own number for a Service's port, or 0 if it has none.
func (m member) target(port corev1.ServicePort) uint16 {
	if port.TargetPort.Type == intstr.Int {
		return uint16(port.TargetPort.IntVal)
	}
	for c := range podspec.Containers(&m.Spec, nil) {
		for _, own := range c.Ports {
			if own.Name == port.TargetPort.StrVal && own.Protocol == port.Protocol {
				return uint16(own.ContainerPort)
			}
		}
	}
	return 0
}

// allocate leaves out the first 256 addresses, among which is the Resolver.
func allocate(key string, taken map[netip.Addr]bool) netip.Addr {
	sum, base := sha256.Sum256([]byte(key)), Range().Addr().As4()
	for n := binary.BigEndian.Uint16(sum[:]); ; n++ {
		if address := netip.AddrFrom4([4]byte{base[0], base[1], byte(n >> 8), byte(n)}); n > 255 && !taken[address] {
			taken[address] = true
			return address
		}
	}
}

func (t *Table) addVirtual(name string, address netip.Addr, service *corev1.Service, members []member) {
	t.addAddress(name, address)
	for _, port := range service.Spec.Ports {
		route := Route{Protocol: port.Protocol, From: netip.AddrPortFrom(address, uint16(port.Port))}
		for _, m := range members {
			if target := m.target(port); target != 0 {
				route.To = append(route.To, netip.AddrPortFrom(m.address, target))
			}
		}
		t.Routes = append(t.Routes, route)
		t.addServer(name, port, Server{name, uint16(port.Port)})
	}
}

func (t *Table) addHeadless(name string, service *corev1.Service, members []member) {
	for _, m := range members {
		host := strings.ReplaceAll(m.address.String(), ".", "-")
		if m.Spec.Hostname != "" && m.Spec.Subdomain == service.Name {
			host = m.Spec.Hostname
		}
		t.addAddress(name, m.address)
		t.addAddress(host+"."+name, m.address)
		for _, port := range service.Spec.Ports {
			t.addServer(name, port, Server{host + "." + name, m.target(port)})
		}
	}
}

func (t *Table) addAddress(name string, address netip.Addr) {
	records := t.Names[name]
	records.Addresses = append(records.Addresses, address)
	t.Names[name] = records
}

// addServer lists a server under its Service's name, and its port's if it has one.
func (t *Table) addServer(service string, port corev1.ServicePort, server Server) {
	names := []string{service}
	if port.Name != "" {
		names = append(names, strings.ToLower(fmt.Sprintf("_%s._%s.%s", port.Name, port.Protocol, service)))
	}
	for _, name := range names {
		if records := t.Names[name]; server.Port != 0 {
			records.Servers = append(records.Servers, server)
			t.Names[name] = records
		}
	}
}
