package bench

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestMemoryCountsTheDaemonAndTheRuntimeAndNoPod(t *testing.T) {
	proc := t.TempDir()
	for _, p := range []struct {
		pid, parent, anonymous, pss int
		name                        string
	}{
		{10, 1, 16, 40, "berth"}, {11, 10, 1, 2, "sh"},
		{12, 10, 20, 50, "containerd"}, {13, 1, 4, 5, "containerd-shim"},
		{14, 13, 900, 900, "postgres"},
	} {
		dir := filepath.Join(proc, fmt.Sprint(p.pid))
		if err := errors.Join(
			os.Mkdir(dir, 0o700),
			os.WriteFile(dir+"/stat", fmt.Appendf(nil, "%d (%s) S %d%s\n", p.pid, p.name, p.parent, strings.Repeat(" 0", 48)), 0o600),
			os.WriteFile(dir+"/smaps_rollup", fmt.Appendf(nil, "0-1 ---p 0 00:00 0 [rollup]\nRss: 999999 kB\nPss: %d kB\nAnonymous: %d kB\n", p.pss<<10, p.anonymous<<10), 0o600),
		); err != nil {
			t.Fatal(err)
		}
	}
	got, err := measureMemory(proc, 10)
	if want := (Footprint{Alone: Memory{17, 42}, WithRuntime: Memory{41, 97}}); err != nil || got != want {
		t.Errorf("got %+v (%v), want %+v", got, err, want)
	}
	if got, err := measureMemory(proc, 9); err == nil {
		t.Errorf("a daemon that has ended uses %+v", got)
	}
}

func TestOnlyTheDaemonsAnonymousMemoryDecidesAComparison(t *testing.T) {
	upstream := Footprint{Memory{40, 80}, Memory{140, 200}}
	for anonymous, met := range map[float64]bool{20: true, 21: false} {
		results := Footprint{Memory{anonymous, 79}, Memory{120, 199}}.Against("idle", upstream, 0.5)
		for i, baseline := range []float64{40, 80, 140, 200} {
			if r := results[i]; *r.Baseline != baseline || r.Met != (met || i > 0) {
				t.Errorf("%s is %g against %g, and met: %t", r.Name, r.Berth, *r.Baseline, r.Met)
			}
		}
	}
}
