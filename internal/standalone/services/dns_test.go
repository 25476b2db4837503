package services

import (
	"net/netip"
	"testing"
	"time"

	"github.com/miekg/dns"
)

func TestAQueryThatEndsAfterItsHeaderIsMalformed(t *testing.T) {
	const headerBytes = 12
	s, err := Start(t.Context(), Config{Subnet: netip.MustParsePrefix("127.0.0.0/24")})
	check(t, err)
	defer func() { check(t, s.Stop()) }()
	query, err := new(dns.Msg).SetQuestion("db."+zone, dns.TypeA).Pack()
	check(t, err)
	conn, err := dns.Dial("udp", s.resolver[0].To[0].String())
	check(t, err)
	defer conn.Close()
	check(t, conn.SetDeadline(time.Now().Add(time.Minute)))
	for length, want := range map[int]int{headerBytes: dns.RcodeFormatError, len(query): dns.RcodeNameError} {
		_, err := conn.Write(query[:length])
		check(t, err)
		reply, err := conn.ReadMsg()
		check(t, err)
		if reply.Rcode != want {
			t.Errorf("%d bytes get %s, want %s", length, dns.RcodeToString[reply.Rcode], dns.RcodeToString[want])
		}
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
