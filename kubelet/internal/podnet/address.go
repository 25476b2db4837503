package podnet

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"os"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	utilnet "k8s.io/apimachinery/pkg/util/net"

	"berth.io/berth/internal/host/namespace"
	"berth.io/berth/internal/model/podspec"
)

// HostIP returns the machine's address on its default route, or else its loopback.
func HostIP() string {
	ip, err := utilnet.ChooseHostInterface()
	if err != nil {
		return "127.0.0.1"
	}
	return ip.String()
}

// DialInside connects to an IP address from the network of the process pid.
func DialInside(ctx context.Context, pid int, network, address string) (conn net.Conn, err error) {
	// A name would be resolved and dialled on other threads, in the machine's network.
	target, err := netip.ParseAddrPort(address)
	if host, port, _ := net.SplitHostPort(address); host == "localhost" {
		target, err = netip.ParseAddrPort("127.0.0.1:" + port)
	}
	if err != nil {
		return nil, fmt.Errorf("the pod has no network, so %q must be an IP address: %w", address, err)
	}
	netns, err := os.Open(fmt.Sprintf("/proc/%d/ns/net", pid))
	if err != nil {
		return nil, err
	}
	defer netns.Close()
	err = namespace.Disposable(func() (err error) {
		if err := unix.Setns(int(netns.Fd()), unix.CLONE_NEWNET); err != nil {
			return fmt.Errorf("enter the pod's network: %w", err)
		}
		conn, err = new(net.Dialer).DialContext(ctx, network, target.String())
		return err
	})
	return conn, err
}

// SharedHostPort returns a host port that both pods ask for, if there is one.
func SharedHostPort(a, b *corev1.Pod) (int32, bool) {
	anyAddress := func(ip string) bool { return ip == "" || ip == "0.0.0.0" }
	for _, p := range podspec.HostPorts(a) {
		for _, q := range podspec.HostPorts(b) {
			if p.HostPort == q.HostPort && p.Protocol == q.Protocol && (p.HostIP == q.HostIP || anyAddress(p.HostIP) || anyAddress(q.HostIP)) {
				return p.HostPort, true
			}
		}
	}
	return 0, false
}
