package environment

import (
	"fmt"
	"net"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

// link adds the variables by which a container finds a Service that has an address.
func (v *Variables) link(service *corev1.Service) {
	ip := service.Spec.ClusterIP
	if ip == "" || ip == corev1.ClusterIPNone {
		return
	}
	upper := func(name string) string { return strings.ToUpper(strings.ReplaceAll(name, "-", "_")) }
	prefix := upper(service.Name)
	v.set(prefix+"_SERVICE_HOST", ip)
	for i, port := range service.Spec.Ports {
		number, protocol := strconv.Itoa(int(port.Port)), strings.ToLower(string(port.Protocol))
		url := protocol + "://" + net.JoinHostPort(ip, number)
		if i == 0 {
			v.set(prefix+"_SERVICE_PORT", number)
			v.set(prefix+"_PORT", url)
		}
		if port.Name != "" {
			v.set(prefix+"_SERVICE_PORT_"+upper(port.Name), number)
		}
		name := fmt.Sprintf("%s_PORT_%s_%s", prefix, number, port.Protocol)
		v.set(name, url)
		v.set(name+"_PROTO", protocol)
		v.set(name+"_PORT", number)
		v.set(name+"_ADDR", ip)
	}
}
