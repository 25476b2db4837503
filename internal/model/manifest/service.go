package manifest

import (
	"cmp"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metavalidation "k8s.io/apimachinery/pkg/apis/meta/v1/validation"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"berth.io/berth/internal/model/podspec/check"
)

// defaultService leaves out what a server allocates, and what only a cluster reads.
func defaultService(spec *corev1.ServiceSpec) {
	spec.Type = cmp.Or(spec.Type, corev1.ServiceTypeClusterIP)
	spec.SessionAffinity = cmp.Or(spec.SessionAffinity, corev1.ServiceAffinityNone)
	for i := range spec.Ports {
		port := &spec.Ports[i]
		port.Protocol = cmp.Or(port.Protocol, corev1.ProtocolTCP)
		if port.TargetPort == intstr.FromInt32(0) || port.TargetPort == intstr.FromString("") {
			port.TargetPort = intstr.FromInt32(port.Port)
		}
	}
}

func (v *validator) service(service *corev1.Service, path *field.Path) {
	spec := &service.Spec
	v.Optional(field.NewPath("metadata", "name"), service.Name, validation.IsDNS1123Label)
	check.OneOf(&v.List, path.Child("type"), &spec.Type,
		corev1.ServiceTypeClusterIP, corev1.ServiceTypeNodePort, corev1.ServiceTypeLoadBalancer, corev1.ServiceTypeExternalName)
	v.Add(metavalidation.ValidateLabels(spec.Selector, path.Child("selector"))...)
	v.refuse(path.Child("sessionAffinity"), spec.SessionAffinity != corev1.ServiceAffinityNone, "each connection goes to any ready pod; remove it")
	if spec.Type == corev1.ServiceTypeExternalName {
		v.Name(path.Child("externalName"), strings.TrimSuffix(spec.ExternalName, "."), validation.IsDNS1123Subdomain)
	} else {
		v.Require(path.Child("ports"), len(spec.Ports) > 0 || spec.ClusterIP == corev1.ClusterIPNone, "add one, or set clusterIP: None")
	}
	names, numbers := map[string]bool{}, map[string]bool{}
	for i, port := range spec.Ports {
		at := path.Child("ports").Index(i)
		if len(spec.Ports) > 1 || port.Name != "" {
			v.Name(at.Child("name"), port.Name, validation.IsDNS1123Label)
			v.Unique(at.Child("name"), port.Name, names)
		}
		check.Between(&v.List, at.Child("port"), &port.Port, 1, 65535)
		check.OneOf(&v.List, at.Child("protocol"), &port.Protocol, corev1.ProtocolTCP, corev1.ProtocolUDP, corev1.ProtocolSCTP)
		v.Unique(at, fmt.Sprintf("%d/%s", port.Port, port.Protocol), numbers)
		if port.TargetPort.Type == intstr.String {
			v.Format(at.Child("targetPort"), port.TargetPort.StrVal, validation.IsValidPortName)
		} else {
			check.Between(&v.List, at.Child("targetPort"), &port.TargetPort.IntVal, 1, 65535)
		}
	}
}
