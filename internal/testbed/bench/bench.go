// Package bench reports a benchmark's figures beside their baselines and
// targets. It never fails a run for missing a target.
package bench

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"text/tabwriter"
	"time"

	"berth.io/berth/internal/testbed"
)

// Result is one figure. Its name ends with its unit.
type Result struct {
	Name  string  `json:"name"`
	Berth float64 `json:"berth"`
	// Baseline was measured in the same run. It is nil for an absolute target.
	Baseline *float64 `json:"baseline"`
	Target   string   `json:"target"`
	Met      bool     `json:"met"`
}

// Figure is a figure that has no target.
func Figure(name string, berth float64) Result {
	return Result{Name: name, Berth: berth, Target: "none", Met: true}
}

// AtMost is a figure with an absolute limit.
func AtMost(name string, berth, limit float64) Result {
	return Result{Name: name, Berth: berth, Target: fmt.Sprintf("at most %g", limit), Met: berth <= limit}
}

// AtMostTimes is a figure that may be up to factor times its baseline.
func AtMostTimes(name string, berth, baseline, factor float64) Result {
	return Result{name, berth, &baseline, fmt.Sprintf("at most %g×", factor), berth <= factor*baseline}
}

// AtLeastTimes is a figure that must reach factor times its baseline.
func AtLeastTimes(name string, berth, baseline, factor float64) Result {
	return Result{name, berth, &baseline, fmt.Sprintf("at least %g×", factor), berth >= factor*baseline}
}

// Report prints the results as a table, and writes bench.json at the top of the checkout.
func Report(results []Result) error {
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 3, ' ', 0)
	fmt.Fprintln(table, "FIGURE\tBERTH\tBASELINE\tRATIO\tTARGET\tMET")
	for _, r := range results {
		baseline, ratio := "-", "-"
		if r.Baseline != nil {
			baseline = fmt.Sprintf("%.4g", *r.Baseline)
			if *r.Baseline != 0 {
				ratio = fmt.Sprintf("%.2f×", r.Berth / *r.Baseline)
			}
		}
		fmt.Fprintf(table, "%s\t%.4g\t%s\t%s\t%s\t%t\n", r.Name, r.Berth, baseline, ratio, r.Target, r.Met)
	}
	data, err := json.MarshalIndent(results, "", "  ")
	return errors.Join(table.Flush(), err, os.WriteFile(file(), append(data, '\n'), 0o644))
}

// Last returns what was reported last.
func Last() (results []Result, err error) {
	data, err := os.ReadFile(file())
	if err == nil {
		err = json.Unmarshal(data, &results)
	}
	return results, err
}

func file() string { return filepath.Join(testbed.Checkout(), "bench.json") }

// Percentile returns the smallest sample that at least p percent do not exceed.
func Percentile[T cmp.Ordered](samples []T, p float64) T {
	sorted := slices.Sorted(slices.Values(samples))
	return sorted[max(0, int(math.Ceil(p/100*float64(len(sorted))))-1)]
}

// Milliseconds returns d as a figure.
func Milliseconds(d time.Duration) float64 { return float64(d) / float64(time.Millisecond) }
