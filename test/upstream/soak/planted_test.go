//go:build soak

package soak_test

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"berth.io/berth/internal/testbed"
	"berth.io/berth/test/upstream/joined"
)

// edit replaces the one place in a source file that has the old text.
type edit struct{ file, old, replacement string }

// TestPlantedBugsAreCaught soaks a berth that is built with a bug, and wants a tenant to notice.
func TestPlantedBugsAreCaught(t *testing.T) {
	for _, bug := range []struct {
		name, finding string
		edits         []edit
	}{
		{"a double grant", "two holders", []edit{
			// ResourceClaims are offered the disks that limits hold, and may take them.
			{"internal/storage/report/offers.go", "own.Spare(p.Name, d) {", `own.Spare(p.Name, d) || record.Owner.Door == "DevicePlugin" { record.Owner = model.Owner{}`},
			{"internal/storage/grants/claim.go", ".Spare(record.Pool, d):", `.Spare(record.Pool, d) && record.Owner.Door != "DevicePlugin":`},
		}},
		{"an early wipe", "a synced write is lost", []edit{
			// A pod counts as gone once its directory has not changed for a while.
			{"internal/storage/podstate/podstate.go", `_, err := os.Lstat(podDirectory); podDirectory == "" || !errors.Is(err, fs.ErrNotExist)`,
				`info, err := os.Lstat(podDirectory); podDirectory == "" || err == nil && time.Since(info.ModTime()) > 10*time.Second`},
			{"internal/storage/podstate/podstate.go", `"io/fs"`, `"time"`},
		}},
	} {
		t.Run(bug.name, func(t *testing.T) {
			self, err := os.Executable()
			check(t, err)
			// With no stage in its environment, it makes a test bed of its own.
			cmd := exec.Command(self, "-test.run=^TestStandalone$", "-faults=200")
			cmd.Env = []string{"PATH=" + os.Getenv("PATH"), "HOME=" + os.Getenv("HOME"), "TMPDIR=" + os.TempDir(), "BERTH_BINARY=" + plant(t, bug.edits)}
			out, err := cmd.CombinedOutput()
			report := regexp.MustCompile("a tenant reports: .*").Find(out)
			if err == nil || !strings.Contains(string(report), bug.finding) {
				t.Fatalf("the soak ended with %v, and did not find %q:\n%s", err, bug.finding, out)
			}
			t.Logf("%s", report)
		})
	}
}

// plant builds berth with the edits, and leaves the source alone.
func plant(t *testing.T, edits []edit) string {
	dir := t.TempDir()
	overlay := struct{ Replace map[string]string }{map[string]string{}}
	for i, e := range edits {
		original, edited := filepath.Join(testbed.Checkout(), e.file), filepath.Join(dir, fmt.Sprint(i, ".go"))
		source, err := os.ReadFile(original)
		if check(t, err); strings.Count(string(source), e.old) != 1 {
			t.Fatalf("%s no longer has %q once: plant the bug anew", e.file, e.old)
		}
		check(t, os.WriteFile(edited, []byte(strings.Replace(string(source), e.old, e.replacement, 1)), 0o600))
		overlay.Replace[original] = edited
	}
	text, err := json.Marshal(overlay)
	check(t, err)
	check(t, os.WriteFile(filepath.Join(dir, "overlay.json"), text, 0o600))
	berth := filepath.Join(dir, "berth")
	joined.Build(t, filepath.Join(testbed.Checkout(), "cmd/berth"), berth, "-overlay="+filepath.Join(dir, "overlay.json"))
	return berth
}
