package services

import (
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
)

func TestAServiceLeadsToItsReadyPodsAlone(t *testing.T) {
	pod := func(namespace, app, ip string, ready corev1.ConditionStatus) *corev1.Pod {
		return &corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Labels: map[string]string{"app": app}},
			Spec:       corev1.PodSpec{Containers: []corev1.Container{{Ports: []corev1.ContainerPort{{Name: "sql", ContainerPort: 5432, Protocol: corev1.ProtocolTCP}}}}},
			Status:     corev1.PodStatus{PodIP: ip, Conditions: []corev1.PodCondition{{Type: corev1.PodReady, Status: ready}}},
		}
	}
	service := func(name, clusterIP string) *corev1.Service {
		return &corev1.Service{ObjectMeta: metav1.ObjectMeta{Namespace: "own", Name: name}, Spec: corev1.ServiceSpec{
			ClusterIP: clusterIP, Selector: map[string]string{"app": "db"},
			Ports: []corev1.ServicePort{{Port: 80, TargetPort: intstr.FromString("sql"), Protocol: corev1.ProtocolTCP}},
		}}
	}
	services := []*corev1.Service{service("db", ""), service("each", corev1.ClusterIPNone)}
	table := Plan(services, []*corev1.Pod{
		pod("own", "db", "10.0.0.1", corev1.ConditionTrue), pod("own", "db", "10.0.0.2", corev1.ConditionTrue),
		pod("own", "db", "10.0.0.3", corev1.ConditionFalse), pod("own", "web", "10.0.0.4", corev1.ConditionTrue), pod("other", "db", "10.0.0.5", corev1.ConditionTrue),
	}, "salt")

	address := Plan(services, nil, "salt").Names["db.own.svc."+zone].Addresses[0]
	want := fmt.Sprintf("-d %s -p tcp --dport 80 -m statistic --mode random --probability 0.50000 -j DNAT --to-destination 10.0.0.1:5432\n"+
		"-d %[1]s -p tcp --dport 80 -j DNAT --to-destination 10.0.0.2:5432", address)
	if got := strings.Join(natRules(table.Routes), "\n"); got != want || !Range().Contains(address) {
		t.Errorf("the rules are\n%s\nwant\n%s", got, want)
	}
	if got := fmt.Sprint(table.Names["each.own.svc."+zone].Addresses); got != "[10.0.0.1 10.0.0.2]" {
		t.Errorf("the headless Service has %s", got)
	}
}
