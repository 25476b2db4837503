//go:build root

package metrics_test

import (
	"os"
	"reflect"
	"strings"
	"testing"

	"sigs.k8s.io/yaml"

	"berth.io/berth/internal/testbed"
)

func TestTheChartShipsTheSameRulesAndDashboardOnlyWhenAsked(t *testing.T) {
	type object struct {
		Kind string
		Spec struct{ Groups []struct{ Rules []rule } }
		Data map[string]string
	}
	render := func(values string) (rules []rule, dashboard string) {
		text := testbed.Command(t, testbed.Built(t, "tools/helm"), "template", shipped(".."), "--kube-version=1.37.0", "--set=image=berth"+values)
		for document := range strings.SplitSeq(text, "\n---\n") {
			var o object
			check(t, yaml.Unmarshal([]byte(document), &o))
			if dashboard += o.Data["berth.json"]; o.Kind == "PrometheusRule" {
				rules = o.Spec.Groups[0].Rules
			}
		}
		return rules, dashboard
	}
	if rules, dashboard := render(""); rules != nil || dashboard != "" {
		t.Error("they are installed unasked")
	}
	rules, dashboard := render(",monitoring.alerts=true,monitoring.dashboard=true,monitoring.podMonitor=true")
	if !reflect.DeepEqual(rules, alertRules()) || dashboard != string(must(os.ReadFile(shipped("dashboard.json")))) {
		t.Errorf("the chart has the rules %+v, and the dashboard %s", rules, dashboard)
	}
}
