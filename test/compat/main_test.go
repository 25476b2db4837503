// Package compat_test holds berth to what its releases have promised: its names, its
// output, and reading what they stored. An addition passes. A break of a name fails,
// unless the changelog gives its upgrade step, and nothing excuses stored state.
package compat_test

import (
	"flag"
	"testing"

	"berth.io/berth/internal/testbed"
)

var update = flag.Bool("update", false, "write the baselines, and compare nothing")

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
