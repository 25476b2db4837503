//go:build conformance

package conformance

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/onsi/ginkgo/v2/types"

	"berth.io/berth/internal/testbed"
	"berth.io/berth/test/upstream/joined"
)

func TestMain(m *testing.M) { testbed.Main(m) }

// lane is the tests that one ginkgo runs. Most of them only wait, so a lane has
// many processes. The slow ones all begin at once, since the longest sets the run's length.
type lane struct {
	name, labels string
	processes    int
}

func TestNodeConformance(t *testing.T) {
	focus, err := regexp.Compile(os.Getenv("FOCUS"))
	must(t, err)
	dir := testbed.Built(t, "conformance")
	suite := startCluster(t)

	lanes := []lane{{"slow", "NodeConformance && Slow", 16}, {"rest", "NodeConformance && !Slow", 24}}
	var runs []*exec.Cmd
	for _, l := range lanes {
		runs = append(runs, l.start(t, suite, focus, dir))
	}
	var results []result
	for i, l := range lanes {
		_ = runs[i].Wait() // It fails if any test does. Its report says whether that is news.
		results = append(results, l.results(t, suite, focus, dir)...)
	}
	if len(results) == 0 {
		t.Fatalf("no test matches FOCUS=%s", focus)
	}
	fmt.Print("\n", tables(results), "\n")
	must(t, os.WriteFile(filepath.Join(dir, "results.md"), []byte(tables(results)), 0o644))
	for _, r := range results {
		if r.surprise {
			t.Errorf("%s: %s\n\t%s", r.verdict, r.name, r.reason)
		}
	}
}

// suite is how Kubernetes' tests find the cluster and their images, and which will not pass there.
type suite struct {
	*joined.Cluster
	environment []string
	exceptions  []exception
}

func (l lane) start(t *testing.T, s suite, focus *regexp.Regexp, dir string) *exec.Cmd {
	args := []string{
		"run", fmt.Sprint("--procs=", l.processes), "--label-filter=" + l.labels, "--focus=" + focus.String(),
		"--timeout=1h", "--no-color", "--silence-skips", "--output-dir=" + dir, "--json-report=" + l.name + ".json",
	}
	if skip := os.Getenv("SKIP"); skip != "" {
		args = append(args, "--skip="+skip)
	}
	for _, e := range s.exceptions {
		if e.verdict == notRunnable {
			args = append(args, "--skip="+regexp.QuoteMeta(e.text))
		}
	}
	must(t, os.RemoveAll(filepath.Join(dir, l.name+".json")))
	log, err := os.Create(filepath.Join(dir, l.name+".log"))
	must(t, err)
	defer log.Close()
	cmd := exec.Command(testbed.Built(t, "tools/ginkgo"), append(args, testbed.Built(t, "conformance/suite.test"),
		"--", "--kubeconfig="+s.Kubeconfig, "--kubectl-path="+testbed.Built(t, "tools/kubectl"), "--provider=skeleton")...)
	cmd.Env, cmd.Stdout, cmd.Stderr = s.environment, log, log
	must(t, cmd.Start())
	t.Logf("the %s lane writes to %s", l.name, log.Name())
	return cmd
}

func (l lane) results(t *testing.T, s suite, focus *regexp.Regexp, dir string) (results []result) {
	data, err := os.ReadFile(filepath.Join(dir, l.name+".json"))
	must(t, err)
	var reports []types.Report
	must(t, json.Unmarshal(data, &reports))
	for _, report := range reports {
		if why := report.SpecialSuiteFailureReasons; len(why) > 0 {
			t.Errorf("the %s lane was cut short: %q", l.name, why)
		}
		for _, spec := range report.SpecReports {
			mine, err := spec.MatchesLabelFilter(l.labels)
			must(t, err)
			if r, counted := judge(spec, s.exceptions); mine && counted && (r.verdict != notRunnable || focus.MatchString(r.name)) {
				results = append(results, r)
			}
		}
	}
	return results
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
