package smart

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"unicode/utf8"
)

// sample returns a healthy drive's output, with pairs of texts replaced.
func sample(t testing.TB, name string, edits ...string) []byte {
	text, err := os.ReadFile(filepath.Join("testdata", name+".json"))
	if err != nil {
		t.Fatal(err)
	}
	for i := 0; i < len(edits); i += 2 {
		if !strings.Contains(string(text), edits[i]) {
			t.Fatalf("%s lacks %s", name, edits[i])
		}
	}
	return []byte(strings.NewReplacer(edits...).Replace(string(text)))
}

func TestHealthyDrivesGiveTheirFigures(t *testing.T) {
	for name, want := range map[string]string{
		"ata":  `{"celsius":36,"remapped":8,"uncorrected":2}`,
		"scsi": `{"celsius":41,"wornPercent":7,"remapped":3,"uncorrected":5}`,
		"nvme": `{"celsius":44,"wornPercent":12,"uncorrected":0}`,
	} {
		// An unsupported command, an old attribute and old log entries condemn nothing.
		for _, status := range []int{0, 4, 32, 64, 128, 4 | 32 | 64 | 128} {
			report, err := parse(sample(t, name), status)
			if got, _ := json.Marshal(report); err != nil || string(got) != want {
				t.Errorf("%s with the status %d gives %s, %v", name, status, got, err)
			}
		}
	}
}

func TestEachSignOfFailureIsNamed(t *testing.T) {
	const passed, warning = `"passed": true`, `"critical_warning": 0`
	for _, c := range []struct {
		text   []byte
		status int
		want   string
	}{
		{sample(t, "ata", passed, `"passed": false`), 8, "it fails its own health assessment"},
		{sample(t, "ata", `10, "when_failed": ""`, `10, "when_failed": "now"`), 16, "its attribute Reallocated_Sector_Ct has reached its threshold"},
		{sample(t, "ata", `"past"`, `"now"`), 32, ""},
		{sample(t, "ata", `{"value": 0}`, `{"value": 24}`), 0, "it cannot read 24 of its sectors"},
		{sample(t, "ata", `{"value": 0}`, `{"value": 24}`, "Current_Pending_Sector", "Total_Erase_Count"), 0, ""},
		{sample(t, "scsi", passed, `"passed": false, "scsi": {"asc": 93, "ie_string": "SPINDLE\n\u001b IMPENDING FAILURE"}`), 8, "it reports SPINDLE IMPENDING FAILURE"},
		{sample(t, "nvme", passed, `"passed": false`, warning, `"critical_warning": 9`), 8, "its spare blocks are nearly used up, it has become read-only"},
		{sample(t, "nvme", passed, `"passed": false`, warning, `"critical_warning": 2`), 8, ""},
		{sample(t, "nvme", passed, `"passed": false`, warning, `"critical_warning": 6`), 8, "its reliability is degraded"},
		{sample(t, "nvme", warning, `"critical_warning": 4`, `"media_errors": 0`, `"media_errors": 99999999999999999999999`), 8, "its reliability is degraded"},
		{[]byte(`{"smart_sta`), 8 | 64, "it fails its own health assessment"},
	} {
		if report, err := parse(c.text, c.status); err != nil || report.Failure != c.want {
			t.Errorf("got %q, %v; want %q", report.Failure, err, c.want)
		}
	}
}

func TestNoAnswerIsNeitherHealthNorFailure(t *testing.T) {
	for _, c := range []struct {
		text   string
		status int
		want   string
	}{
		{"{}", exitAsleep, "asleep"},
		{"{}", exitMaybeAsleep, "asleep"},
		{"=======> UNRECOGNIZED OPTION: json", 1, "7.3 or later"},
		{`{"smartctl": {"messages": [{"string": "open device failed"}]}}`, 2, "open device failed"},
		{`{"temperature": {"current": 0}}`, 4, "no health assessment"},
	} {
		if _, err := parse([]byte(c.text), c.status); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s with the status %d gives %v", c.text, c.status, err)
		}
	}
}

func FuzzParse(f *testing.F) {
	for _, name := range []string{"ata", "scsi", "nvme"} {
		f.Add(sample(f, name), uint8(0))
		f.Add(sample(f, name, "true", "false"), uint8(8))
	}
	f.Fuzz(func(t *testing.T, text []byte, status uint8) {
		report, err := parse(text, int(status))
		if err != nil && (report != Report{} || status&exitFailing != 0) {
			t.Errorf("got %+v and %v", report, err)
		}
		if !utf8.ValidString(report.Failure) || utf8.RuneCountInString(report.Failure) > longestText || strings.ContainsAny(report.Failure, "\n\x1b\x00") {
			t.Errorf("the failure is %q", report.Failure)
		}
	})
}
