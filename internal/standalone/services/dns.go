package services

import (
	"context"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/miekg/dns"
)

// ttl is short, since a pod that restarts has a new address.
const ttl = 5

// isPod also knows the pods that are left on a subnet which the bridge had before.
func (s *Services) isPod(client netip.Addr) bool {
	if s.config.Subnet.Contains(client) {
		return true
	}
	bridge, err := net.InterfaceByName(s.config.Bridge)
	if err != nil {
		return false
	}
	addresses, _ := bridge.Addrs() // The bridge may have just gone.
	return slices.ContainsFunc(addresses, func(address net.Addr) bool {
		subnet, err := netip.ParsePrefix(address.String())
		return err == nil && subnet.Contains(client)
	})
}

// ServeDNS answers for the cluster's domain, and passes other questions to the
// machine's resolvers.
func (s *Services) ServeDNS(w dns.ResponseWriter, query *dns.Msg) {
	reply := new(dns.Msg).SetReply(query)
	client, _ := netip.ParseAddrPort(w.RemoteAddr().String())
	network := w.RemoteAddr().Network()
	switch {
	case !s.isPod(client.Addr().Unmap()):
		reply.Rcode = dns.RcodeRefused
	case len(query.Question) != 1: // The server checks only the count in the header.
		reply.Rcode = dns.RcodeFormatError
	case dns.IsSubDomain(zone, query.Question[0].Name):
		s.answer(reply, query.Question[0], network)
	default:
		reply = s.forward(query, network)
	}
	if network == "udp" {
		size := dns.MinMsgSize
		if options := query.IsEdns0(); options != nil {
			size = int(options.UDPSize())
		}
		reply.Truncate(size)
	}
	_ = w.WriteMsg(reply) // A client that hears nothing asks again.
}

func (s *Services) answer(reply *dns.Msg, question dns.Question, network string) {
	reply.Authoritative, reply.RecursionAvailable = true, true
	names, name := s.table.Load().Names, question.Name
	header := func(kind uint16) dns.RR_Header {
		return dns.RR_Header{Name: name, Rrtype: kind, Class: dns.ClassINET, Ttl: ttl}
	}
	records, exists := names[strings.ToLower(name)]
	// The bound ends a circle of aliases.
	for hops := 0; records.Alias != "" && hops < 8; hops++ {
		reply.Answer = append(reply.Answer, &dns.CNAME{Hdr: header(dns.TypeCNAME), Target: records.Alias})
		if name = records.Alias; !dns.IsSubDomain(zone, name) {
			reply.Answer = append(reply.Answer, s.forward(new(dns.Msg).SetQuestion(name, question.Qtype), network).Answer...)
			return
		}
		records, exists = names[name]
	}
	switch {
	case !exists:
		reply.Rcode = dns.RcodeNameError
	case question.Qtype == dns.TypeA:
		for _, address := range records.Addresses {
			reply.Answer = append(reply.Answer, &dns.A{Hdr: header(dns.TypeA), A: address.AsSlice()})
		}
	case question.Qtype == dns.TypeSRV:
		for _, server := range records.Servers {
			reply.Answer = append(reply.Answer, &dns.SRV{Hdr: header(dns.TypeSRV), Weight: 1, Port: server.Port, Target: server.Name})
		}
	}
}

// forward reads the machine's configuration each time, since DHCP and VPNs change it.
func (s *Services) forward(query *dns.Msg, network string) *dns.Msg {
	if machine, err := dns.ClientConfigFromFile("/etc/resolv.conf"); err == nil {
		client := dns.Client{Net: network}
		for _, server := range machine.Servers {
			if reply, _, err := client.ExchangeContext(context.Background(), query, net.JoinHostPort(server, machine.Port)); err == nil {
				reply.Compress = true
				return reply
			}
		}
	}
	return new(dns.Msg).SetRcode(query, dns.RcodeServerFailure)
}
