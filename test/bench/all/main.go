// Command all runs the benchmarks that it is given, one after the other, and
// reports them in one table. What each prints goes to standard error.
package main

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"

	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/bench"
)

func main() {
	var all []bench.Result
	var failures error
	for _, name := range os.Args[1:] {
		results, err := run(name)
		if err != nil {
			failures = errors.Join(failures, fmt.Errorf("%s: %w", name, err))
		}
		for _, result := range results {
			if len(os.Args) > 2 {
				result.Name = name + ": " + result.Name
			}
			all = append(all, result)
		}
	}
	if err := errors.Join(bench.Report(all), failures); err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run(name string) ([]bench.Result, error) {
	for _, parent := range []string{"test/bench", "test/upstream/bench"} {
		dir := filepath.Join(testbed.Checkout(), parent, name)
		if _, err := os.Stat(dir); err != nil {
			continue
		}
		fmt.Fprintln(os.Stderr, "==", name)
		cmd := exec.Command("go", "run", "-C", dir, ".")
		cmd.Stdout, cmd.Stderr = os.Stderr, os.Stderr
		if err := cmd.Run(); err != nil {
			return nil, err
		}
		return bench.Last()
	}
	return nil, errors.New("there is no such benchmark")
}
