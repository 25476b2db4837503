//go:build root

package metrics_test

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/host/diskhealth/smart"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/model/usage"
	"berth.io/berth/internal/node/director"
	"berth.io/berth/internal/node/metrics"
	"berth.io/berth/internal/storage"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/volumes"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/sysfstree"
)

func TestMain(m *testing.M) { testbed.Main(m) }

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func shipped(name string) string {
	return filepath.Join(testbed.Checkout(), "charts", "berth", "monitoring", name)
}

// troubledNode has a claim on a failing disk, one on a missing disk and one on a filling filesystem.
func troubledNode(t *testing.T) *storage.Engine {
	tree, root, files := sysfstree.New(t), t.TempDir(), t.TempDir()
	tree.NVMe(sysfstree.Disk{Name: "nvme0n1", WWID: "eui.0123456789abcdef"})
	tree.Set("nvme0n1", "stat", "1 2 3 4 5 6 7 8 9 10 11")
	state := ledger.NewState()
	for name, id := range map[string]model.DiskID{"failing": "wwid:eui.0123456789abcdef", "missing": "wwid:away"} {
		state.PutDisk(ledger.Disk{ID: id, Pool: "raw", SizeBytes: 1 << 30, Content: ledger.Used, Owner: model.Owner{Door: v1alpha1.DoorCSI, Volume: name}})
		state.Volumes.Put(ledger.Volume{Description: ledger.Description{Name: name, ClaimNamespace: "shop", ClaimName: name, Pool: "raw", SizeBytes: 1 << 30}, Kind: placement.Whole, Disk: id, Phase: ledger.Ready})
	}
	check(t, errors.Join(os.Mkdir(filepath.Join(root, "storage"), 0o700), ledger.Create(filepath.Join(root, "storage", "ledger.db"), state)))
	testbed.Command(t, "mount", "-t", "tmpfs", "-o", "size=52m", "files", files)
	t.Cleanup(func() { testbed.Command(t, "umount", files) })
	core := must(storage.Open(t.Context(), storage.Config{Root: root, Log: slog.New(slog.DiscardHandler), Inventory: inventory.New(inventory.Options{
		Sys: tree.Sys, Dev: tree.Dev, Proc: tree.Proc,
		SMART: func(context.Context, smart.Drive) (smart.Report, error) {
			return smart.Report{Failure: "it is worn out", Celsius: new(40), WornPercent: new(104), Remapped: new(uint64(1)), Uncorrected: new(uint64(2))}, nil
		},
	})}))
	done := make(chan error, 1)
	go func() { done <- core.Run(t.Context()) }()
	t.Cleanup(func() { check(t, errors.Join(<-done, core.Close())) })
	check(t, core.SetPools(t.Context(), []v1alpha1.Pool{{ObjectMeta: metav1.ObjectMeta{Name: "files"}, Spec: v1alpha1.PoolSpec{File: &v1alpha1.FilePool{Directory: files}}}}))
	must(core.Volumes.Create(t.Context(), placement.Demand{Name: "filling", ClaimNamespace: "shop", ClaimName: "filling", Pool: "files", Bytes: 16 << 20, FSType: placement.Ext4}))
	return core
}

// troubledStandbys has a standby that is late and one that is not, and a volume whose refreshes fail and one whose do not.
type troubledStandbys struct{}

func (troubledStandbys) List() (list []volumes.KeptStandby) {
	for claim, age := range map[string]time.Duration{"late": time.Hour, "timely": 9 * time.Minute} {
		list = append(list, volumes.KeptStandby{Copy: model.Volume{Of: claim, ClaimNamespace: "shop", ClaimName: claim}, Moment: time.Now().Add(-age), Interval: 5 * time.Minute})
	}
	return list
}

func (troubledStandbys) Sources() (list []volumes.SourceStatus) {
	for claim, reason := range map[string]string{"cut": "cannot reach the agent", "timely": ""} {
		list = append(list, volumes.SourceStatus{Protection: volumes.Protection{Volume: claim}, Claim: model.Binding{Namespace: "shop", Name: claim}, Reason: reason})
	}
	return list
}

// scrapeTrouble returns the samples of a troubledNode whose three claims one pod uses.
func scrapeTrouble(t *testing.T) (samples []string) {
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "db"}}
	for _, name := range []string{"failing", "missing", "filling"} {
		pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{Name: name, VolumeSource: corev1.VolumeSource{
			PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: name},
		}})
	}
	handler := metrics.Handler(metrics.Node{
		View:        troubledNode(t).View,
		Standbys:    troubledStandbys{},
		FindHolders: func(_ context.Context, facts *usage.Facts) error { facts.Pods = []*corev1.Pod{pod}; return nil },
	}, slog.Default(), director.Standings{
		{Policy: "p", Namespace: "shop", Claim: "stale"}:  {Last: time.Unix(-1e6, 0), Due: time.Unix(-1e5, 0), Trouble: "it has failed"}, // promtool's clock starts at zero.
		{Policy: "p", Namespace: "shop", Claim: "timely"}: {Last: time.Unix(1, 0), Due: time.Unix(2, 0)},
	})
	testbed.Eventually(t, func() error {
		page := httptest.NewRecorder()
		handler.ServeHTTP(page, httptest.NewRequest(http.MethodGet, "/metrics", nil))
		if !strings.Contains(page.Body.String(), `cause="DiskFailing"`) {
			return fmt.Errorf("no disk is failing:\n%s", page.Body)
		}
		samples = regexp.MustCompile(`(?m)^berth_.*`).FindAllString(page.Body.String(), -1)
		return nil
	})
	return samples
}

type rule struct {
	Alert, Expr string
	Annotations map[string]string
}

func alertRules() []rule {
	var file struct{ Groups []struct{ Rules []rule } }
	must(0, yaml.Unmarshal(must(os.ReadFile(shipped("alerts.yaml"))), &file))
	return file.Groups[0].Rules
}

type query struct{ Expr, LegendFormat string }

func dashboardQueries() (queries []query) {
	var dashboard struct{ Panels []struct{ Targets []query } }
	must(0, json.Unmarshal(must(os.ReadFile(shipped("dashboard.json"))), &dashboard))
	for _, panel := range dashboard.Panels {
		queries = append(queries, panel.Targets...)
	}
	return queries
}

func captures(pattern, text string) (found []string) {
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		found = append(found, strings.FieldsFunc(cmp.Or(match[1:]...), func(r rune) bool { return r == ',' || r == ' ' })...)
	}
	return found
}

func TestTheRulesAndTheDashboardUseOnlyWhatIsExportedAndDocumented(t *testing.T) {
	exported, manual := map[string][]string{}, string(must(os.ReadFile(filepath.Join(testbed.Checkout(), "docs", "reference", "metrics.md"))))
	for _, sample := range scrapeTrouble(t) {
		// The scrape adds these two.
		exported[captures(`^(\w+)`, sample)[0]] = append(captures(`[{,](\w+)="`, sample), "instance", "node")
	}
	for name := range exported {
		if !strings.Contains(manual, "`"+name+"`") {
			t.Errorf("the manual lacks %s", name)
		}
	}
	queries := dashboardQueries()
	for _, r := range alertRules() {
		queries = append(queries, query{r.Expr, r.Annotations["description"]})
	}
	for _, q := range queries {
		names := captures(`(berth_\w+)`, q.Expr)
		labels := append(captures(`(\w+)(?:=~?|!=)"|by \((.*?)\)`, q.Expr), captures(`\$labels\.(\w+)|{{(\w+)}}`, q.LegendFormat)...)
		if len(names) == 0 || len(labels) == 0 {
			t.Errorf("nothing was found to check in %+v", q)
		}
		for _, name := range names {
			for _, label := range labels {
				if !slices.Contains(exported[name], label) {
					t.Errorf("%+v needs %s with the label %s, and it has %v", q, name, label, exported[name])
				}
			}
		}
	}
}

func TestPrometheusFiresEachAlertAndAnswersEachPanel(t *testing.T) {
	samples := scrapeTrouble(t)
	// A thin pool needs device-mapper, and a mismatch a broken tracker. Their series differ from this one only in their cause.
	filling := samples[slices.IndexFunc(samples, func(s string) bool { return strings.Contains(s, string(model.CauseFilesystemFilling)) })]
	for _, cause := range []model.Cause{model.CauseThinPoolFilling, model.CauseMoveMismatch} {
		samples = append(samples, strings.Replace(filling, string(model.CauseFilesystemFilling), string(cause), 1))
	}

	script := new(bytes.Buffer)
	fmt.Fprintf(script, "rule_files: [%q]\ntests:\n- interval: 1m\n  input_series:\n", shipped("alerts.yaml"))
	for _, sample := range samples {
		cut := strings.LastIndexByte(sample, ' ')
		series := strings.Replace(regexp.MustCompile(`\w+="",?`).ReplaceAllString(sample[:cut], ""), "{", `{instance="a",`, 1)
		fmt.Fprintf(script, "  - {series: %q, values: %q}\n", series, strings.TrimSpace(strings.Repeat(sample[cut:], 11)))
	}
	script.WriteString("  promql_expr_test:\n")
	wantSome := func(expr string) {
		fmt.Fprintf(script, "  - {expr: %q, eval_time: 10m, exp_samples: [{value: 1}]}\n", "group("+expr+")")
	}
	for _, q := range dashboardQueries() {
		wantSome(strings.NewReplacer("$instance", "a", "$__rate_interval", "5m").Replace(q.Expr))
	}
	for _, r := range alertRules() {
		wantSome(fmt.Sprintf(`ALERTS{alertname=%q,alertstate="firing"}`, r.Alert))
	}
	for alert, claim := range map[string]string{"BerthDiskMissing": "missing", "BerthFilesystemFilling": "filling"} {
		wantSome(fmt.Sprintf(`ALERTS{alertname=%q,namespace="shop",persistentvolumeclaim=%q,pod="db"}`, alert, claim))
	}
	for alert, claim := range map[string]string{"BerthStandbyLate": "late", "BerthStandbyFailing": "cut", "BerthBackupLate": "stale", "BerthBackupFailing": "stale"} {
		fmt.Fprintf(script, "  - {expr: %q, eval_time: 10m, exp_samples: [{labels: %q, value: 1}]}\n",
			fmt.Sprintf("group by (persistentvolumeclaim) (ALERTS{alertname=%q})", alert), fmt.Sprintf("{persistentvolumeclaim=%q}", claim))
	}
	device := captures(`berth_disk_failing{device="(.*?)"`, strings.Join(samples, "\n"))[0]
	fmt.Fprintf(script, `  alert_rule_test:
  - eval_time: 10m
    alertname: BerthDiskFailing
    exp_alerts:
    - exp_labels: {severity: critical, instance: a, cause: DiskFailing, device: %[1]q, disk: "wwid:eui.0123456789abcdef", pool: raw, namespace: shop, persistentvolumeclaim: failing, pod: db}
      exp_annotations:
        summary: A disk is failing, and takes nothing new.
        description: Disk %[1]s (wwid:eui.0123456789abcdef) on a is failing. It holds claim shop/failing. Pod shop/db uses it.
`, device)
	path := filepath.Join(t.TempDir(), "test.yaml")
	check(t, os.WriteFile(path, script.Bytes(), 0o600))
	testbed.Command(t, testbed.Built(t, "tools/promtool"), "test", "rules", path)
}
