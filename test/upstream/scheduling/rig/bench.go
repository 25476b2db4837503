package rig

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/bench"
)

// Main is the main function of a benchmark. It measures in the test bed, as a
// test, since the rig cleans up as tests do. It parses the flags first.
func Main(name string, measure func(*testing.T) []bench.Result) {
	run := func(t *testing.T) {
		results := measure(t)
		if err := bench.Report(results); err != nil {
			t.Fatal(err)
		}
	}
	testbed.Run(func() int {
		testing.Main(func(_, _ string) (bool, error) { return true, nil }, []testing.InternalTest{{Name: name, F: run}}, nil, nil)
		return 0
	})
}

// Progress tells whoever waits how a run went, and how busy the machine was.
func Progress(format string, args ...any) {
	load, _ := os.ReadFile("/proc/loadavg")
	lastMinute, _, _ := strings.Cut(string(load), " ")
	fmt.Fprintf(os.Stderr, "%s (load %s)\n", fmt.Sprintf(format, args...), lastMinute)
}
