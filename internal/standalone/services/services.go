package services

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/miekg/dns"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/host/iptables"
)

// Config names the bridge whose pods are served.
type Config struct {
	Bridge string
	Subnet netip.Prefix
}

// Services serves one bridge.
type Services struct {
	config  Config
	table   atomic.Pointer[Table]
	servers []*dns.Server
	serving sync.WaitGroup
	// resolver leads from the Resolver to the servers.
	resolver []Route
	applied  []string
}

// Start serves DNS on the bridge's own address, at ports that are free. Pods reach
// it from the first Update on.
func Start(ctx context.Context, config Config) (*Services, error) {
	s := &Services{config: config}
	s.table.Store(new(Table))
	// The bridge gets its address only with its first pod.
	listen := net.ListenConfig{Control: func(_, _ string, conn syscall.RawConn) (err error) {
		return errors.Join(conn.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.SOL_IP, unix.IP_FREEBIND, 1) }), err)
	}}
	address := netip.AddrPortFrom(config.Subnet.Addr().Next(), 0).String()
	packets, err := listen.ListenPacket(ctx, "udp4", address)
	if err != nil {
		return nil, fmt.Errorf("serve DNS to pods: %w", err)
	}
	streams, err := listen.Listen(ctx, "tcp4", address)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("serve DNS to pods: %w", err), packets.Close())
	}
	s.serve(&dns.Server{PacketConn: packets, UDPSize: dns.DefaultMsgSize}, corev1.ProtocolUDP, packets.LocalAddr())
	s.serve(&dns.Server{Listener: streams}, corev1.ProtocolTCP, streams.Addr())
	return s, nil
}

func (s *Services) serve(server *dns.Server, protocol corev1.Protocol, at net.Addr) {
	started := make(chan struct{})
	server.Handler, server.NotifyStartedFunc = s, sync.OnceFunc(func() { close(started) })
	s.serving.Go(func() {
		defer server.NotifyStartedFunc()
		_ = server.ActivateAndServe() // Its socket is open, so it ends only at Stop.
	})
	<-started
	s.servers = append(s.servers, server)
	s.resolver = append(s.resolver, Route{protocol, netip.AddrPortFrom(Resolver(), 53), []netip.AddrPort{netip.MustParseAddrPort(at.String())}})
}

// Update puts these Services in force, the oldest first. Calls must not overlap.
func (s *Services) Update(ctx context.Context, services []*corev1.Service, pods []*corev1.Pod) error {
	table := Plan(services, pods, s.config.Bridge)
	if rules := natRules(slices.Concat(s.resolver, table.Routes)); !slices.Equal(rules, s.applied) {
		if err := iptables.SetChain(ctx, "nat", s.chain(), rules); err != nil {
			return err
		}
		if s.applied == nil {
			if err := iptables.Ensure(ctx, s.hooks()...); err != nil {
				return err
			}
		}
		s.applied = rules
	}
	s.table.Store(&table)
	return nil
}

func (s *Services) chain() string { return strings.ToUpper(s.config.Bridge) + "-SERVICES" }

// hooks send Services' traffic to the chain, make replies come back through the
// machine, and refuse what has no pod to go to.
func (s *Services) hooks() []iptables.Rule {
	bridge, addresses := s.config.Bridge, Range().String()
	return []iptables.Rule{
		{Table: "nat", Chain: "PREROUTING", Spec: []string{"-i", bridge, "-d", addresses, "-j", s.chain()}},
		{Table: "nat", Chain: "POSTROUTING", Spec: []string{"-o", bridge, "-m", "conntrack", "--ctorigdst", addresses, "-j", "MASQUERADE"}},
		{Table: "filter", Chain: "FORWARD", Spec: []string{"-i", bridge, "-d", addresses, "-j", "REJECT"}, First: true},
		// The kernel limits how often it answers by ICMP, and not by reset.
		{Table: "filter", Chain: "FORWARD", Spec: []string{"-i", bridge, "-d", addresses, "-p", "tcp", "-j", "REJECT", "--reject-with", "tcp-reset"}, First: true},
	}
}

// natRules give each of a route's pods an equal share of new connections.
func natRules(routes []Route) (rules []string) {
	for _, route := range routes {
		for i, to := range route.To {
			share := ""
			if left := len(route.To) - i; left > 1 {
				share = fmt.Sprintf(" -m statistic --mode random --probability %.5f", 1/float64(left))
			}
			rules = append(rules, fmt.Sprintf("-d %s -p %s --dport %d%s -j DNAT --to-destination %s",
				route.From.Addr(), strings.ToLower(string(route.Protocol)), route.From.Port(), share, to))
		}
	}
	return rules
}

// Stop ends DNS. The NAT rules stay, for pods that keep running, until Remove.
func (s *Services) Stop() (err error) {
	for _, server := range s.servers {
		err = errors.Join(err, server.Shutdown())
	}
	s.serving.Wait()
	return err
}

// Remove takes away the NAT rules.
func (s *Services) Remove(ctx context.Context) error {
	return errors.Join(iptables.Remove(ctx, s.hooks()...), iptables.RemoveChain(ctx, "nat", s.chain()))
}
