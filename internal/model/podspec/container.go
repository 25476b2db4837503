package podspec

import (
	"fmt"
	"math"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/validate/content"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"berth.io/berth/internal/model/podspec/check"
)

func (v *validator) containers(path *field.Path) {
	v.Require(path.Child("containers"), len(v.spec.Containers) > 0, "add a container")
	names, hostPorts := map[string]bool{}, map[string]bool{}
	for i := range v.spec.Containers {
		c, at := &v.spec.Containers[i], path.Child("containers").Index(i)
		v.container(c, at, names)
		v.ports(c.Ports, at.Child("ports"), hostPorts, v.spec.HostNetwork)
		v.probesAndHooks(c, at)
	}
	for i := range v.spec.InitContainers {
		c, at := &v.spec.InitContainers[i], path.Child("initContainers").Index(i)
		v.container(c, at, names)
		v.ports(c.Ports, at.Child("ports"), map[string]bool{}, false)
		if IsSidecar(c) {
			v.probesAndHooks(c, at)
			continue
		}
		const why = "an init container runs to its end; remove it, or set restartPolicy: Always for a sidecar"
		v.Forbid(at.Child("lifecycle"), c.Lifecycle != nil, why)
		v.Forbid(at.Child("startupProbe"), c.StartupProbe != nil, why)
		v.Forbid(at.Child("livenessProbe"), c.LivenessProbe != nil, why)
		v.Forbid(at.Child("readinessProbe"), c.ReadinessProbe != nil, why)
	}
}

func (v *validator) restarts(c *corev1.Container, path *field.Path) {
	check.OneOf(&v.List, path.Child("restartPolicy"), c.RestartPolicy,
		corev1.ContainerRestartPolicyAlways, corev1.ContainerRestartPolicyOnFailure, corev1.ContainerRestartPolicyNever)
	v.Require(path.Child("restartPolicy"), c.RestartPolicy != nil || len(c.RestartPolicyRules) == 0, "restartPolicyRules need a policy to fall back on")
	v.Forbid(path.Child("restartPolicyRules"), len(c.RestartPolicyRules) > 20, "at most 20 rules are allowed")
	for i, rule := range c.RestartPolicyRules {
		at := path.Child("restartPolicyRules").Index(i)
		v.Require(at.Child("action"), rule.Action != "", "use Restart")
		if v.Require(at.Child("exitCodes"), rule.ExitCodes != nil, "") {
			check.OneOf(&v.List, at.Child("exitCodes", "operator"), &rule.ExitCodes.Operator,
				corev1.ContainerRestartRuleOnExitCodesOpIn, corev1.ContainerRestartRuleOnExitCodesOpNotIn)
			v.Forbid(at.Child("exitCodes", "values"), len(rule.ExitCodes.Values) > 255, "at most 255 exit codes are allowed")
		}
	}
}

func (v *validator) container(c *corev1.Container, path *field.Path, names map[string]bool) {
	v.Name(path.Child("name"), c.Name, content.IsDNS1123Label)
	v.Unique(path.Child("name"), c.Name, names)
	v.Require(path.Child("image"), c.Image != "", "")
	// Kubernetes finds this in a template only once it makes a pod.
	v.Forbid(path.Child("image"), c.Image != strings.TrimSpace(c.Image), "the name begins or ends with white space; remove that")
	check.OneOf(&v.List, path.Child("imagePullPolicy"), &c.ImagePullPolicy, corev1.PullAlways, corev1.PullIfNotPresent, corev1.PullNever)
	check.OneOf(&v.List, path.Child("terminationMessagePolicy"), &c.TerminationMessagePolicy,
		corev1.TerminationMessageReadFile, corev1.TerminationMessageFallbackToLogsOnError)
	v.restarts(c, path)
	v.environment(c, path)
	v.mounts(c, path)
	v.resources(c.Resources, path.Child("resources"))
	if c.SecurityContext != nil {
		v.containerSecurity(c.SecurityContext, path.Child("securityContext"))
	}
}

func (v *validator) ports(ports []corev1.ContainerPort, path *field.Path, hostPorts map[string]bool, hostNetwork bool) {
	names := map[string]bool{}
	for i, port := range ports {
		at := path.Index(i)
		v.Optional(at.Child("name"), port.Name, validation.IsValidPortName)
		v.Unique(at.Child("name"), port.Name, names)
		check.Between(&v.List, at.Child("containerPort"), &port.ContainerPort, 1, math.MaxUint16)
		check.OneOf(&v.List, at.Child("protocol"), &port.Protocol, corev1.ProtocolTCP, corev1.ProtocolUDP, corev1.ProtocolSCTP)
		if port.HostPort != 0 {
			check.Between(&v.List, at.Child("hostPort"), &port.HostPort, 1, math.MaxUint16)
			v.Unique(at.Child("hostPort"), fmt.Sprintf("%s:%d/%s", port.HostIP, port.HostPort, port.Protocol), hostPorts)
			v.Forbid(at.Child("hostPort"), hostNetwork && port.HostPort != port.ContainerPort, "with hostNetwork it must equal containerPort; remove it")
		}
	}
}
