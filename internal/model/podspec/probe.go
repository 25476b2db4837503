package podspec

import (
	"fmt"
	"math"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/utils/ptr"

	"berth.io/berth/internal/model/podspec/check"
)

func (v *validator) probesAndHooks(c *corev1.Container, path *field.Path) {
	const once = "must be 1 for a startup or liveness probe; remove it"
	if p, at := c.StartupProbe, path.Child("startupProbe"); p != nil {
		v.probe(p, at)
		v.Forbid(at.Child("successThreshold"), p.SuccessThreshold > 1, once)
	}
	if p, at := c.LivenessProbe, path.Child("livenessProbe"); p != nil {
		v.probe(p, at)
		v.Forbid(at.Child("successThreshold"), p.SuccessThreshold > 1, once)
	}
	if p, at := c.ReadinessProbe, path.Child("readinessProbe"); p != nil {
		v.probe(p, at)
		v.Forbid(at.Child("terminationGracePeriodSeconds"), p.TerminationGracePeriodSeconds != nil, "a readiness probe stops nothing; remove it")
	}
	if c.Lifecycle != nil {
		v.hook(c.Lifecycle.PostStart, path.Child("lifecycle", "postStart"))
		v.hook(c.Lifecycle.PreStop, path.Child("lifecycle", "preStop"))
	}
}

func (v *validator) probe(p *corev1.Probe, path *field.Path) {
	v.ExactlyOne(path, "exec httpGet tcpSocket grpc", p.Exec != nil, p.HTTPGet != nil, p.TCPSocket != nil, p.GRPC != nil)
	v.action(p.Exec, p.HTTPGet, path)
	if p.TCPSocket != nil {
		v.port(p.TCPSocket.Port, path.Child("tcpSocket", "port"))
	}
	if p.GRPC != nil {
		v.port(intstr.FromInt32(p.GRPC.Port), path.Child("grpc", "port"))
	}
	check.AtLeast(&v.List, path.Child("initialDelaySeconds"), &p.InitialDelaySeconds, 0)
	check.AtLeast(&v.List, path.Child("timeoutSeconds"), &p.TimeoutSeconds, 1)
	check.AtLeast(&v.List, path.Child("periodSeconds"), &p.PeriodSeconds, 1)
	check.AtLeast(&v.List, path.Child("successThreshold"), &p.SuccessThreshold, 1)
	check.AtLeast(&v.List, path.Child("failureThreshold"), &p.FailureThreshold, 1)
	check.AtLeast(&v.List, path.Child("terminationGracePeriodSeconds"), p.TerminationGracePeriodSeconds, 1)
}

func (v *validator) hook(h *corev1.LifecycleHandler, path *field.Path) {
	if h == nil || h.TCPSocket != nil {
		return
	}
	v.ExactlyOne(path, "exec httpGet sleep", h.Exec != nil, h.HTTPGet != nil, h.Sleep != nil)
	v.action(h.Exec, h.HTTPGet, path)
	if grace := ptr.Deref(v.spec.TerminationGracePeriodSeconds, 0); h.Sleep != nil {
		v.Forbid(path.Child("sleep", "seconds"), h.Sleep.Seconds < 0 || h.Sleep.Seconds > grace,
			fmt.Sprintf("must be from 0 to the pod's terminationGracePeriodSeconds, %d", grace))
	}
}

func (v *validator) action(exec *corev1.ExecAction, get *corev1.HTTPGetAction, path *field.Path) {
	if exec != nil {
		v.Require(path.Child("exec", "command"), len(exec.Command) > 0, "")
	}
	if at := path.Child("httpGet"); get != nil {
		v.port(get.Port, at.Child("port"))
		check.OneOf(&v.List, at.Child("scheme"), &get.Scheme, corev1.URISchemeHTTP, corev1.URISchemeHTTPS)
		for i, header := range get.HTTPHeaders {
			v.Name(at.Child("httpHeaders").Index(i).Child("name"), header.Name, validation.IsHTTPHeaderName)
		}
	}
}

func (v *validator) port(port intstr.IntOrString, path *field.Path) {
	switch {
	case port.Type == intstr.Int:
		check.Between(&v.List, path, &port.IntVal, 1, math.MaxUint16)
	case port.IntValue() > 0:
		v.Add(field.Invalid(path, port.StrVal, "a port in quotes is a name; remove the quotes"))
	default:
		v.Format(path, port.StrVal, validation.IsValidPortName)
	}
}
