package chart_test

import (
	"fmt"
	"testing"

	registrationv1 "k8s.io/api/admissionregistration/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"berth.io/berth/internal/testbed"
)

func TestTheControllerMayChangeOnlyItsWebhooksCertificates(t *testing.T) {
	c := startCluster(t)
	c.install(t, "drainWebhook: true")
	controller := kubernetes.NewForConfigOrDie(c.plane.User(t, "system:serviceaccount:"+installation+":berth-controller"))
	admin, own := c.AdmissionregistrationV1().ValidatingWebhookConfigurations(), controller.AdmissionregistrationV1().ValidatingWebhookConfigurations()
	type hooks = []registrationv1.ValidatingWebhook
	update := func(change func(hooks) hooks, dryRun ...string) error {
		configuration := must(admin.Get(t.Context(), "berth-drain", metav1.GetOptions{}))
		configuration.Webhooks = change(configuration.Webhooks)
		_, err := own.Update(t.Context(), configuration, metav1.UpdateOptions{DryRun: dryRun})
		return err
	}
	for name, change := range map[string]func(hooks) hooks{
		"rules":   func(h hooks) hooks { h[0].Rules[0].Resources = []string{"secrets"}; return h },
		"service": func(h hooks) hooks { h[0].ClientConfig.Service.Name = "other"; return h },
		"failure": func(h hooks) hooks { h[0].FailurePolicy = new(registrationv1.Fail); return h },
		"match":   func(h hooks) hooks { h[0].MatchConditions = nil; return h },
		"another": func(h hooks) hooks { h = append(h, h[0]); h[1].Name = "other.berth.io"; return h },
	} {
		testbed.Eventually(t, func() error { // A policy takes a moment to come into force.
			return lacking(name+": "+fmt.Sprint(update(change, metav1.DryRunAll)), "may change only the caBundle")
		})
	}
	check(t, update(func(h hooks) hooks { h[0].ClientConfig.CABundle = []byte("certificates"); return h }))
	if _, err := own.List(t.Context(), metav1.ListOptions{}); !apierrors.IsForbidden(err) {
		t.Errorf("listing all webhooks gave %v", err)
	}

	c.install(t, "drainWebhook: true\ncontroller: {replicas: 3}")
	if got := must(admin.Get(t.Context(), "berth-drain", metav1.GetOptions{})).Webhooks[0].ClientConfig.CABundle; string(got) != "certificates" {
		t.Errorf("an upgrade has left the caBundle %q", got)
	}
	c.install(t, "")
	if left := must(admin.List(t.Context(), metav1.ListOptions{})).Items; len(left) > 0 {
		t.Errorf("the default values leave %v", left)
	}
}
